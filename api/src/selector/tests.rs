use proptest::{prelude::*, test_runner::RngSeed};

use super::{like::Like, *};
use crate::v1::{HeaderValue, Options, Properties, header_value::Value};

fn properties() -> Properties {
    let headers = [
        ("region", Value::Text("eu".into())),
        ("note", Value::Text("it's 5%".into())),
        ("digits", Value::Text("5".into())),
        ("lines", Value::Text("a\nb".into())),
        ("my-note", Value::Integer(1)),
        ("total", Value::Integer(120)),
        ("big", Value::Integer((1 << 53) + 1)),
        ("weight", Value::Number(2.5)),
        ("rush", Value::Flag(true)),
    ];
    Properties {
        headers: headers.map(|(name, v)| (name.into(), HeaderValue::from(v))).into(),
        options: Some(Options { correlation_id: "c1".into(), ..Options::default() }),
    }
}

/// True, false and unknown are told apart through `NOT`.
fn result(text: &str, version: u32, message: Candidate) -> &'static str {
    let holds = |text: &str| Selector::stored(text, version).map(|it| it.matches(message));
    match (holds(text), holds(&format!("NOT ({text})"))) {
        (Err(_), _) => "refused",
        (Ok(true), _) => "true",
        (_, Ok(true)) => "false",
        _ => "unknown",
    }
}

#[test]
fn each_expression_of_the_table_has_its_result() {
    let properties = properties();
    let message = Candidate { destination: b"queue:orders", ..(&properties).into() };
    let rows = include_str!("results.txt").lines().filter(|line| !line.starts_with('#'));
    let mut wrong = Vec::new();
    for row in rows {
        let (results, text) = row.split_once('|').unwrap();
        let results: Vec<_> = results.split_whitespace().collect();
        let got = result(text, Selector::VERSION, message);
        if got != results[0] {
            wrong.push(format!("{row}: {got}"));
        }
        // What version 0 refused was never stored.
        let stored = if results[2] == "." { results[0] } else { results[2] };
        let got = result(text, 0, message);
        if stored != "refused" && got != stored {
            wrong.push(format!("{row}: {got} in version 0"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(result(" ", Selector::VERSION, message), "true");
}

#[test]
fn a_converting_condition_reads_text_as_what_it_meets() {
    let holds = |text: &str| text.parse::<Selector>().unwrap().matches(&properties());
    for text in ["digits > 4.5", "digits * 2 = 10", "digits IN (4, 5)", "rush = 'TRUE'"] {
        assert!(!holds(text) && holds(&format!("{} {text}", Selector::CONVERTING)), "{text}");
    }
    assert!(holds("NOT digits = 5 AND (convert_string_expressions:digits = 5 AND digits = '5')"));
    assert!(!holds("convert_string_expressions:region > 1 OR region <> 1 OR digits = '05'"));
}

#[test]
fn every_jms_field_reads_the_message() {
    let seconds = |seconds| Some(prost_types::Duration { seconds, nanos: 0 });
    let kind = HeaderValue::from(Value::Text("car".into()));
    let options = Options {
        key: "k".into(),
        priority: Some(7),
        ttl: seconds(9),
        delay: seconds(2),
        reply_to: "queue://answers".into(),
        ..Options::default()
    };
    let message = Candidate {
        properties: &Properties {
            headers: [("JMSType".into(), kind)].into(),
            options: Some(options),
        },
        destination: b"topic:t",
        series: 0xab,
        sequence: 12,
        published_at_ms: 5_000,
        transient: true,
        redelivered: true,
        failures: 2,
    };
    for text in [
        "JMSMessageID = '00000000000000ab-12' AND JMSMessageID = 'ID:00000000000000ab-12'",
        "JMSMessageID <> '00000000000000ab-1' AND NOT JMSMessageID <> '00000000000000ab-12'",
        "JMSMessageID IN ('x', '00000000000000ab-12') AND JMSMessageID LIKE 'ID:%-12'",
        "JMSTimestamp = 5000 AND JMSExpiration = 14000 AND JMSDeliveryTime = 7000",
        "JMSDeliveryMode = 'NON_PERSISTENT' AND JMSPriority = 7 AND JMSXGroupID = 'k'",
        "JMSDestination = 'topic:t' AND JMSDestination = 'topic://t'",
        "JMSReplyTo = 'queue:answers' AND JMSReplyTo <> JMSDestination",
        "JMSRedelivered AND JMSXDeliveryCount = 3",
        "JMSType = 'car' AND JMSCorrelationID IS NULL",
        r#""JMSXUserID" IS NULL AND JMS_Vendor IS NULL"#,
    ] {
        assert_eq!(result(text, Selector::VERSION, message), "true", "{text}");
    }
}

#[test]
fn a_bad_selector_is_refused_with_its_position() {
    let nested = |levels| format!("{}a{}", "(".repeat(levels), ")".repeat(levels));
    assert!(nested(32).parse::<Selector>().is_ok());
    assert!(format!("a{} > 0", "+1".repeat(2000)).parse::<Selector>().is_ok());
    for (text, cause) in [
        ("a = ", "position 5 (the end): expected a header's name or a value"),
        ("é = 'x", "position 5 (\"'x\"): the quote is not closed"),
        ("a == 1", "position 4"),
        ("a = 1 b", "position 7 (\"b\"): expected an operator"),
        ("a + 1", "position 1 (\"a + 1\"): expected a condition"),
        ("a > 'x'", "position 5 (\"'x'\"): expected a number"),
        ("a IN ('x'", "position 10 (the end): expected )"),
        ("a LIKE 'x!' ESCAPE '!'", "ends in its escape"),
        ("a = 9223372036854775808", "out of range"),
        ("a = 09", "is octal"),
        ("a + 'x' = b", "+ does not join strings"),
        ("a + b = 'xy'", "+ does not join strings"),
        ("a = 1 -- only ones\n", "write a comment as /* this */"),
        ("a = 1 /* only ones", "the comment is not closed"),
        ("REGEX('^e', a)", "no REGEX(); use LIKE"),
        ("XPATH '/a'", "XPATH is not supported"),
        ("JMSMessageId = 'x'", "write JMSMessageID"),
        ("JMSXUserID = 'x'", "spanmq has no field JMSXUserID"),
        ("JMSDeliveryMode IN ('persistent')", "'PERSISTENT' or 'NON_PERSISTENT'"),
        (&nested(33), "32 levels"),
        (&"NOT ".repeat(1000), "32 levels"),
        (&"- ".repeat(2000), "32 levels"),
        (&" ".repeat(4097), "4097 bytes and the limit is 4096"),
    ] {
        let error = text.parse::<Selector>().unwrap_err();
        assert_eq!(error.reason(), Reason::InvalidSelector);
        assert!(error.message().contains(cause), "{text}: {error}");
    }
}

#[test]
fn like_does_not_backtrack() {
    let like = Like::new(&format!("{}b", "%a".repeat(2000)), None).unwrap();
    assert!(!like.matches(&"a".repeat(10_000)));
    assert!(like.matches(&format!("{}b", "a".repeat(2000))));
    assert!(!like.matches(&format!("{}b", "a".repeat(1999))));
}

fn plain_like(pattern: &[u8], text: &[u8]) -> bool {
    match (pattern, text) {
        ([], _) => text.is_empty(),
        ([b'%', rest @ ..], _) => (0..=text.len()).any(|skip| plain_like(rest, &text[skip..])),
        ([wanted, rest @ ..], [c, text @ ..]) if [b'_', *c].contains(wanted) => {
            plain_like(rest, text)
        }
        _ => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn like_agrees_with_the_plain_way(pattern in "[ab%_]{0,6}", text in "[abc]{0,6}") {
        let expected = plain_like(pattern.as_bytes(), text.as_bytes());
        prop_assert_eq!(Like::new(&pattern, None).unwrap().matches(&text), expected);
    }

    #[test]
    fn any_text_parses_or_gets_a_position(text in "( |a|é|1|\\.|'|\"|\\(|\\)|=|<|-|/\\*|\\*/|0x|_|%|NOT|IN|LIKE){0,12}") {
        match text.parse::<Selector>() {
            Ok(selector) => _ = selector.matches(&Properties::default()),
            Err(error) => prop_assert!(error.message().contains("at position")),
        }
    }
}
