//! A selector on the first line, and a message's headers on the others, each as `NAME=VALUE`.

use spanmq_api::{
    Reason, Selector,
    v1::{HeaderValue, Properties, header_value::Value},
};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (text, headers) = text.split_once('\n').unwrap_or((&text, ""));
    let headers: Vec<_> = headers.split('\n').filter_map(|line| line.split_once('=')).collect();
    if let [(pattern, subject), ..] = headers[..] {
        check_like(pattern, subject);
    }
    let selector = match text.parse::<Selector>() {
        Ok(selector) => selector,
        Err(error) => {
            assert_eq!(error.reason(), Reason::InvalidSelector);
            return assert!(!error.message().contains(char::is_control));
        }
    };
    assert_eq!(selector.as_str(), text);
    let message = message(headers.iter().map(|(name, value)| (*name, typed(value))));
    let is_true = selector.matches(&message);

    // A selector at its limits cannot be wrapped, and an empty one is no expression.
    let wrapped = |text: String| match text.parse::<Selector>() {
        Ok(wrapped) => Some(wrapped.matches(&message)),
        Err(error) => {
            let at_limit = ["nests over", "the limit is"].map(|it| error.message().contains(it));
            assert!(at_limit.contains(&true) || selector.as_str().trim().is_empty(), "{error}");
            None
        }
    };
    assert!(wrapped(format!("NOT NOT ({text}) AND TRUE")).is_none_or(|same| same == is_true));
    // It is exactly one of true, false and unknown.
    if let (Some(is_false), Some(is_unknown)) =
        (wrapped(format!("NOT ({text})")), wrapped(format!("(NOT ({text})) IS NULL")))
    {
        assert_eq!([is_true, is_false, is_unknown].map(u8::from).iter().sum::<u8>(), 1);
    }
}

fn typed(text: &str) -> Value {
    (text.parse().map(Value::Integer).ok())
        .or_else(|| text.parse().map(Value::Number).ok())
        .or_else(|| text.parse().map(Value::Flag).ok())
        .unwrap_or_else(|| Value::Text(text.into()))
}

fn message<'a>(headers: impl IntoIterator<Item = (&'a str, Value)>) -> Properties {
    let header = |(name, value): (&str, _)| (name.into(), HeaderValue::from(value));
    Properties { headers: headers.into_iter().map(header).collect(), options: None }
}

/// `LIKE` against the textbook table of which prefixes match.
fn check_like(pattern: &str, subject: &str) {
    if pattern.len().max(subject.len()) > 200 {
        return;
    }
    let chars: Vec<_> = subject.chars().collect();
    let mut matched = vec![false; chars.len() + 1];
    matched[0] = true;
    for wanted in pattern.chars() {
        if wanted == '%' {
            (1..matched.len()).for_each(|end| matched[end] |= matched[end - 1]);
            continue;
        }
        for end in (1..matched.len()).rev() {
            matched[end] = matched[end - 1] && (wanted == '_' || wanted == chars[end - 1]);
        }
        matched[0] = false;
    }
    let like: Selector = format!("s LIKE '{}'", pattern.replace('\'', "''")).parse().unwrap();
    assert_eq!(like.matches(&message([("s", Value::Text(subject.into()))])), matched[chars.len()]);
}
