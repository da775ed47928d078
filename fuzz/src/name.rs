//! Names, patterns and tokens. The input has one on each line.

use spanmq_api::{Destination, Pattern, Token, limits::MAX_NAME_BYTES};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let patterns: Vec<_> = text.split('\n').take(4).filter_map(check_one).collect();
    for ours in &patterns {
        for theirs in &patterns {
            check_pair(ours, theirs);
        }
    }
}

fn check_one(text: &str) -> Option<Pattern> {
    if let Ok(token) = text.parse::<Token>() {
        assert_eq!(token.to_string(), text, "a token has one spelling");
    }
    let (pattern, destination) = (text.parse::<Pattern>(), text.parse::<Destination>());
    assert_eq!(pattern.as_ref().ok().and_then(Pattern::literal), destination.as_ref().ok());
    if let Err(error) = destination {
        assert!(error.message().len() < 1024 && !error.message().contains(char::is_control));
    }
    let pattern = pattern.ok()?;
    assert_eq!(pattern.as_str().parse().as_ref(), Ok(&pattern));
    assert!(pattern.as_str().len() <= "topic:".len() + MAX_NAME_BYTES);
    assert!(pattern.words().all(|word| !word.is_empty()));
    Some(pattern)
}

fn check_pair(ours: &Pattern, theirs: &Pattern) {
    let (our_words, their_words): (Vec<_>, Vec<_>) =
        (ours.words().collect(), theirs.words().collect());
    let same_kind = ours.kind() == theirs.kind();
    if let Some(name) = theirs.literal() {
        assert_eq!(ours.matches(name), same_kind && fits(&our_words, &their_words));
    }
    // If any name fits both, this one does.
    let witness: Vec<_> = (0..our_words.len().max(their_words.len()))
        .map(|index| {
            let wanted = [our_words.get(index), their_words.get(index)].into_iter().flatten();
            wanted.copied().find(|word| !matches!(*word, "*" | ">")).unwrap_or("x")
        })
        .collect();
    let is_shared = same_kind && fits(&our_words, &witness) && fits(&their_words, &witness);
    assert_eq!(ours.overlaps(theirs), is_shared);
}

fn fits(pattern: &[&str], name: &[&str]) -> bool {
    match (pattern, name) {
        ([], []) | ([">"], [_, ..]) => true,
        ([wanted, pattern @ ..], [word, name @ ..]) => {
            (*wanted == "*" || wanted == word) && fits(pattern, name)
        }
        _ => false,
    }
}
