use proptest::{prelude::*, test_runner::RngSeed};

use super::{like::Like, *};
use crate::v1::{HeaderValue, Options, header_value::Value};

/// True, false or unknown, told apart through `NOT`.
fn truth(text: &str) -> Option<bool> {
    let headers = [
        ("region", Value::Text("eu".into())),
        ("my-note", Value::Text("it's 5%".into())),
        ("total", Value::Integer(120)),
        ("weight", Value::Number(2.5)),
        ("rush", Value::Flag(true)),
    ];
    let message = Properties {
        headers: headers.map(|(name, v)| (name.into(), HeaderValue { value: Some(v) })).into(),
        options: Some(Options { correlation_id: "c1".into(), ..Options::default() }),
    };
    let holds = |text: &str| text.parse::<Selector>().unwrap().matches(&message);
    if holds(text) { Some(true) } else { holds(&format!("NOT ({text})")).then_some(false) }
}

#[test]
fn logic_has_three_values() {
    for text in [
        " ",
        "region = 'eu' and total > 100",
        "rush OR missing = 1",
        "total = 120.0 AND weight * 2 = 5 AND total / 7 = 17",
        "1 + 2 * 3 - -1 = 0x8 AND -total < -1e2 AND total -1 = 119L",
        "total BETWEEN 120 AND 121 AND total NOT BETWEEN 1 AND 2",
        "region IN ('us', 'eu') AND total NOT IN (1, -2)",
        r#""my-note" LIKE 'it''s _!%' ESCAPE '!'"#,
        "missing IS NULL AND region IS NOT NULL AND JMSXGroupID IS NULL",
        "JMSPriority = 4 AND JMSCorrelationID = 'c1'",
        "rush OR rush AND FALSE",
        "total > -9223372036854775808",
    ] {
        assert_eq!(truth(text), Some(true), "{text}");
    }
    for text in ["region = 'EU'", "total = '120'", "total <> '1'", "missing AND NOT rush"] {
        assert_eq!(truth(text), Some(false), "{text}");
    }
    for text in [
        "missing = missing",
        "missing <> 1 AND rush",
        "missing NOT IN ('a') OR FALSE",
        "missing NOT LIKE 'a'",
        "total / 0 = 1",
        "total * 9223372036854775807 > 0",
        "region",
    ] {
        assert_eq!(truth(text), None, "{text}");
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
        (&nested(33), "32 levels"),
        (&"NOT ".repeat(1000), "32 levels"),
        (&"-".repeat(4000), "32 levels"),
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
    fn any_text_parses_or_gets_a_position(text in "( |a|é|1|\\.|'|\"|\\(|\\)|=|<|-|NOT|IN|LIKE){0,12}") {
        match text.parse::<Selector>() {
            Ok(selector) => _ = selector.matches(&Properties::default()),
            Err(error) => prop_assert!(error.message().contains("at position")),
        }
    }
}
