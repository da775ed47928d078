use bytes::BytesMut;
use spanmq_api::{
    Reason, packed,
    v1::{Options, Properties},
};

use super::*;

const BARE: &str = "topic:reply.0123456789abcdef0123456789abcdef";

fn grants() -> Grants {
    let (service_account, publish) = ("shop/*".into(), vec!["queue:q".into()]);
    let grants = vec![plan::Grant { service_account, publish, ..Default::default() }];
    Access::new(&plan::Access { grants, ..Default::default() }, &[])
        .grants_of(Account::new("shop/web").unwrap())
}

/// Homes keep what is made from these, so a release that changed them would store resends twice.
#[test]
fn an_accounts_seal_is_fixed() {
    let mut id = "p1".to_owned();
    grants().own_id(&mut id);
    assert_eq!(id, "211bb3d843b82091ee682ff933afc397");
}

/// The first eight bytes of the SHA-256 of the three parts, each with a zero byte after it.
#[test]
fn a_series_is_named_by_a_hash_that_nobody_can_aim() {
    let queue = "queue:q".parse().unwrap();
    assert_eq!(series_of(&queue, "persistent", "p"), 0x1683_7f30_ea64_f3ac);
}

#[test]
fn only_a_service_account_is_an_account() {
    let of = |subject| Account::of_subject(subject).map(|account| account.to_string());
    assert_eq!(of("system:serviceaccount:shop:web.1").unwrap(), "shop/web.1");
    for bad in ["shop:*", "shop:a/b", "a/b:c", "shop:a:b", "shop:", ":web", "shop"] {
        assert_eq!(Account::of_subject(&format!("system:serviceaccount:{bad}")), None, "{bad}");
    }
    assert_eq!(of("system:node:shop:web"), None);
}

#[test]
fn a_user_has_its_own_grants_and_names_and_nothing_of_a_namespace_of_that_name() {
    let grant = |account: &str, pattern: &str| plan::Grant {
        service_account: account.into(),
        consume: vec![pattern.into()],
        manage: vec![pattern.into()],
        ..Default::default()
    };
    let grants = vec![grant("shop/*", "topic:>"), grant("user:shop", "topic:t")];
    let access = Access::new(&plan::Access { grants, ..Default::default() }, &[]);
    let [user, web] =
        ["user:shop", "shop/web"].map(|it| access.grants_of(Account::new(it).unwrap()));
    let topic = "topic:t".parse().unwrap();
    assert!(user.check_consume(&topic).is_ok());
    assert!(user.check_consume(&"topic:other".parse().unwrap()).is_err());

    let mut durable = "web/audit".to_owned();
    user.own_durable(&mut durable).unwrap();
    assert_eq!(durable, "user:shop/web/audit");
    for (stored, is_users) in [(&*durable, true), ("shop/web/audit", false)] {
        for (grants, is_own) in [(&user, is_users), (&web, !is_users)] {
            let may = [grants.may_settle(&topic, stored), grants.manages(&topic, stored)];
            assert_eq!(may, [is_own; 2], "{} {stored}", grants.account);
        }
    }
    assert_eq!(
        Account::of_subject("system:serviceaccount:user:shop").unwrap().as_str(),
        "user/shop"
    );
}

/// With these rules, the sites `us` and `shop17`, and `gone`, which has been removed.
fn with_sites(accounts: &[&str]) -> impl Fn(&str) -> Grants + use<> {
    let grant = |account: &&str| plan::Grant {
        service_account: (*account).into(),
        consume: vec!["topic:t".into()],
        manage: vec!["topic:t".into()],
        ..Default::default()
    };
    let site = |name: &str| plan::PlannedSite {
        name: name.into(),
        is_removed: name == "gone",
        ..Default::default()
    };
    let (grants, administrator) = (accounts.iter().map(grant).collect(), "mq/admin".into());
    let planned = plan::Access { grants, administrator, ..Default::default() };
    let access = Access::new(&planned, &["us", "shop17", "gone"].map(site));
    move |account| access.grants_of(Account::new(account).unwrap())
}

#[test]
fn a_rule_is_for_one_site_and_only_while_the_manifest_has_that() {
    let of = with_sites(&["us/*", "bank/*", "us/shop/*", "*/local/default", "gone/a/b", "no/a/b"]);
    for account in ["us/shop", "us/shop/web", "us/local/default", "shop17/local/default"] {
        assert_eq!(of(account).check_admitted(), Ok(()), "{account}");
    }
    let others = ["shop/web", "us/bank/app", "shop17/shop/web", "local/default", "us/local/other"];
    for account in others.into_iter().chain(["gone/a/b", "no/a/b", "gone/local/default"]) {
        assert!(of(account).check_admitted().is_err(), "{account}");
    }
}

#[test]
fn a_site_and_a_namespace_of_one_name_share_no_durable_subscription() {
    let (of, topic) = (with_sites(&["us/*", "us/shop/*"]), "topic:t".parse().unwrap());
    let all = [("us/shop", "checkout/x"), ("us/shop/checkout", "x")];
    for (owner, name) in all {
        let mut stored = name.to_owned();
        of(owner).own_durable(&mut stored).unwrap();
        for (account, _) in all {
            let may =
                [of(account).may_settle(&topic, &stored), of(account).manages(&topic, &stored)];
            assert_eq!(may, [account == owner; 2], "{account} {stored}");
        }
    }
}

#[test]
fn with_no_rule_a_sites_administrator_only_observes_and_is_told_the_rule() {
    let of = with_sites(&[]);
    let observes = |account| of(account).check_observes().is_ok();
    assert!(observes("us/mq/admin") && observes("shop17/local/default"));
    assert!(!["us/mq/other", "gone/mq/admin", "local/default"].into_iter().any(observes));
    let refusal = of("us/mq/admin").check_admin().unwrap_err();
    assert!(refusal.message().ends_with("{serviceAccount: us/mq/admin, admin: true}"), "{refusal}");
}

#[test]
fn sealing_one_message_leaves_its_neighbours_as_they_were() {
    let mut batch = BytesMut::new();
    for reply_to in ["", BARE, "queue:q", "queue:other", ""] {
        let options = Some(Options { reply_to: reply_to.into(), ..Default::default() });
        packed::push(&mut batch, &Properties { options, ..Default::default() }, b"body");
    }
    let mut rest = batch.freeze();
    let screened = grants().screen(&"queue:q".parse().unwrap(), &mut rest);
    let reply_to = |item: packed::Item| item.decode_properties().unwrap().options.unwrap().reply_to;
    let sealed = format!("{BARE}.{}", grants().account.seal(&BARE[12..]));
    let passed: Vec<_> = packed::items(&screened.packed).map(reply_to).collect();
    assert_eq!(passed, ["", &sealed, "queue:q"]);
    assert_eq!((screened.count, packed::check(&screened.packed, 4)), (3, Ok(3)));
    assert_eq!(screened.refusal.unwrap().reason(), Reason::PermissionDenied);
    assert_eq!(packed::items(&rest).map(reply_to).collect::<Vec<_>>(), ["queue:other", ""]);
}

#[test]
fn sealing_keeps_an_option_that_this_release_does_not_know() {
    let known = Options { reply_to: BARE.into(), ..Default::default() };
    let unknown = b"\x9a\x06\x05later";
    let options = [&prost::Message::encode_to_vec(&known)[..], unknown].concat();
    let bytes = options.len() as u8;
    let mut batch = [&[bytes + 2, 0x12, bytes][..], &options, &[0]].concat().into();
    let sealed = grants().screen(&"queue:q".parse().unwrap(), &mut batch).packed;
    let item = packed::items(&sealed).next().unwrap();
    assert_ne!(item.decode_properties().unwrap().options.unwrap().reply_to, BARE);
    assert!(item.properties.windows(unknown.len()).any(|it| it == unknown));
}
