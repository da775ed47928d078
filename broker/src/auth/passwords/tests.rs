use std::{pin::pin, task::Poll};

use futures::{FutureExt, future::join_all, poll};
use spanmq_api::internal::v1::Access;
use tokio::time::advance;

use super::*;

const HERE: &str = "10.0.0.1:4000";

fn plan(epoch: u64, users: &[(&str, &str)]) -> Plan {
    let hashed = |(name, password): &(&str, &str)| {
        let (salt, mut hash) = (name.as_bytes().to_vec(), vec![0; 32]);
        pbkdf2::derive(PBKDF2_HMAC_SHA256, NonZeroU32::MIN, &salt, password.as_bytes(), &mut hash);
        (user_account(name), PasswordHash { iterations: 1, salt: salt.into(), hash: hash.into() })
    };
    let access = Access { passwords: users.iter().map(hashed).collect(), ..Access::default() };
    Plan { epoch, access: Some(access), ..Plan::default() }
}

fn of(users: &[(&str, &str)]) -> Passwords {
    let passwords = Passwords::default();
    passwords.replan(&plan(1, users));
    passwords
}

#[tokio::test(start_paused = true)]
async fn a_right_password_is_hashed_once() {
    let passwords = of(&[("a", "right")]);
    let first = join_all((0..1_000).map(|_| passwords.check("a", "right", HERE))).await;
    assert!(first.iter().all(Option::is_some));
    let _busy = passwords.hasher.lock().await;
    for _ in 0..1_000 {
        assert!(matches!(passwords.check("a", "right", HERE).now_or_never(), Some(Some(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn guesses_hold_logins_from_their_host_and_keep_nobody_out() {
    let passwords = of(&[("a", "right")]);
    passwords.check("a", "right", HERE).await.unwrap();
    let busy = passwords.hasher.lock().await;
    // One that hangs up at once has counted all the same.
    assert!(passwords.check("a", "guess", "10.0.0.1:4001").now_or_never().is_none());
    let mut guesses = pin!(join_all((0..20).map(|_| passwords.check("a", "guess", HERE))));
    let mut right = pin!(passwords.check("a", "right", HERE));
    assert!(poll!(&mut guesses).is_pending() && poll!(&mut right).is_pending());

    let slot = |host: &str| passwords.slot((host, "a"), MISS_SLOTS);
    let other = (2..).map(|it| format!("10.0.0.{it}")).find(|it| slot(it) != slot("10.0.0.1"));
    let other = format!("{}:4000", other.unwrap());
    assert!(matches!(passwords.check("a", "right", &other).now_or_never(), Some(Some(_))));

    advance(HOLD * 2).await;
    assert!(poll!(&mut guesses).is_pending());
    assert!(matches!(poll!(&mut right), Poll::Ready(Some(_))));
    // The right password has not ended the hold for the guesser.
    assert!(passwords.check("a", "right", HERE).now_or_never().is_none());
    drop(busy);
    assert!(guesses.await.iter().all(Option::is_none));
    advance(MISS_COUNTS_FOR).await;
    assert!(matches!(passwords.check("a", "right", HERE).now_or_never(), Some(Some(_))));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_name_waits_for_the_hasher_as_a_wrong_password_does() {
    let passwords = of(&[("a", "right")]);
    let _busy = passwords.hasher.lock().await;
    assert!(passwords.check("nobody", "right", HERE).now_or_never().is_none());
    assert!(passwords.held_until.lock().iter().any(Option::is_some));
}

#[tokio::test(start_paused = true)]
async fn a_plan_revokes_the_passwords_that_it_changes_or_lacks_and_no_other() {
    let before = [("kept", "1"), ("changed", "2"), ("removed", "3")];
    let passwords = of(&before);
    let users = join_all(before.map(|(name, it)| passwords.check(name, it, HERE))).await;
    passwords.replan(&plan(2, &[("kept", "1"), ("changed", "4")]));
    // A login may still come with the plan before.
    passwords.replan(&plan(1, &before));
    let revoked = users.into_iter().map(|it| it.unwrap().revocation.is_cancelled());
    assert_eq!(Vec::from_iter(revoked), [false, true, true]);
    assert!(passwords.check("changed", "2", HERE).await.is_none());
    assert!(passwords.check("changed", "1", HERE).await.is_none());
    assert!(passwords.check("changed", "4", HERE).await.is_some());
}
