use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use super::*;
use crate::pki::{Authority, Error, Files, Source};

const HOUR: Duration = Duration::from_hours(1);

fn invitation() -> Invitation {
    let (network, site, gateways) =
        ("shop/demo".into(), "us".into(), vec!["mq.example.com:7400".into()]);
    Invitation { network, site, gateways, ca: [1; 32], secret: vec![2; 32] }
}

#[test]
fn an_invitation_is_read_as_people_save_it() {
    let line = invitation().to_line();
    let wrapped = format!("  {}\r\n  {}\r\n", &line[..76], &line[76..]);
    let utf16 = format!("\u{feff}{line}\r\n").encode_utf16().flat_map(u16::to_be_bytes).collect();
    for saved in
        [format!("\u{feff}{line}\n").into(), format!("\"{line}\"").into(), wrapped.into(), utf16]
    {
        let saved: Vec<u8> = saved;
        assert_eq!(Invitation::read(&saved), Ok(invitation()));
    }
    assert!(!format!("{:?}", invitation()).contains('2'));
}

#[test]
fn any_change_to_an_invitation_is_noticed() {
    let line = invitation().to_line();
    for at in line.find('.').unwrap() + 1..line.len() {
        let other = if &line[at..=at] == "A" { "B" } else { "A" };
        for changed in [format!("{}{other}{}", &line[..at], &line[at + 1..]), line[..at].into()] {
            assert_eq!(Invitation::read(changed.as_bytes()), Err(BadInvitation::Altered));
        }
    }
    let read = |text: &str| Invitation::read(text.as_bytes()).unwrap_err();
    assert_eq!(read(&line.replace("-1.", "-2.")), BadInvitation::Newer);
    assert_eq!(read(&format!("apiVersion: v1\ninvitation: {line}")), BadInvitation::Objects);
    assert_eq!([read(" \n"), read("hello")], [BadInvitation::Empty, BadInvitation::Other]);
}

#[test]
fn an_invitation_works_once_and_for_one_key_until_it_expires() {
    let (mut registry, now) = (Registry::default(), SystemTime::now());
    [b"a", b"b"].iter().for_each(|secret| registry.invite("us", *secret, [0; 32], now + HOUR));
    let mut join = |site, secret: &[u8], key, at| registry.join(site, secret, [key; 32], at);
    assert!(join("us", b"c", 1, now).unwrap_err().contains("altered"));
    assert_eq!(join("eu", b"a", 1, now), join("us", b"c", 1, now));
    assert!(join("us", b"a", 1, now + HOUR * 2).unwrap_err().contains("expired"));
    assert_eq!([join("us", b"a", 1, now), join("us", b"a", 1, now + HOUR * 2)], [Ok(()), Ok(())]);
    assert!(join("us", b"a", 2, now).unwrap_err().contains("used already"));
    assert!(join("us", b"b", 2, now).unwrap_err().contains("--replace"));
    assert_eq!(registry.standing(&[1; 32]), Standing::Member("us"));
}

#[test]
fn a_key_that_was_shut_out_never_gets_back_in() {
    let (mut registry, now) = (Registry::default(), SystemTime::now());
    [b"a", b"b"].iter().for_each(|secret| registry.invite("us", *secret, [0; 32], now + HOUR));
    registry.join("us", b"a", [1; 32], now).unwrap();
    registry.vacate("us");
    registry.invite("us", b"c", [0; 32], now + HOUR);
    assert!(registry.join("us", b"b", [2; 32], now).unwrap_err().contains("withdrawn"));
    assert!([b"a", b"c"].iter().all(|secret| registry.join("us", *secret, [1; 32], now).is_err()));
    registry.join("us", b"c", [2; 32], now).unwrap();

    registry.keep_only(&BTreeSet::new());
    let stored = Registry::read(Some(&registry.files())).unwrap();
    let says = |key, words| matches!(stored.standing(&[key; 32]), Standing::Dismissed(why) if why.contains(words));
    assert!(says(1, "given to another") && says(2, "removed"));
    assert_eq!((stored.standing(&[3; 32]), stored.member_of("us")), (Standing::Unknown, 0));
}

#[test]
fn an_old_cas_certificate_is_kept_for_as_long_as_a_site_may_go_by_it() {
    let (mut registry, now) = (Registry::default(), SystemTime::now());
    let mut authority = Authority::create(None, None, "", now).unwrap();
    let mut cas = vec![signer_digest(&authority)];
    registry.invite("us", b"a", cas[0], now + HOUR);
    registry.join("us", b"a", [1; 32], now).unwrap();
    registry.certify("shop/demo", &authority, now).unwrap();
    for request in ["1", "2"] {
        authority.rotate_if_due(Source::Own, request, now).unwrap();
        (0..3).for_each(|_| authority.advance());
        cas.push(signer_digest(&authority));
        registry.certify("shop/demo", &authority, now).unwrap();
    }
    assert!(cas.iter().all(|ca| registry.knows(ca)));
    assert!(registry.note_ca("us", &cas[1]) && !registry.note_ca("us", &cas[0]));
    registry.certify("shop/demo", &authority, now).unwrap();
    assert_eq!(Vec::from_iter(cas.iter().map(|ca| registry.knows(ca))), [false, true, true]);
}

#[test]
fn format_1_is_read_and_a_newer_one_refused() {
    let files = |text: &str| Files::from([("sites.json".into(), text.into())]);
    let key = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";
    let sample = format!(
        r#"{{"format":1,"certificates":[],"dismissed":[],"sites":{{"us":{{"member":{{"key":"{key}","ca":"{key}"}},
        "invitations":[{{"secret":"{key}","ca":"{key}","expires":5,"usedBy":"{key}","isWithdrawn":false}}]}}}}}}"#
    );
    assert_eq!(Registry::read(Some(&files(&sample))).unwrap().key_of("us"), Some([1; 32]));
    assert!(matches!(Registry::read(Some(&files(r#"{"format":2}"#))), Err(Error::Newer)));
}
