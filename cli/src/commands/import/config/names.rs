//! Names for brokers that a manifest allows.

use std::collections::HashSet;

/// The nearest DNS label, of any length.
pub fn label(name: &str) -> String {
    let words = name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    Vec::from_iter(words).join("-").to_ascii_lowercase()
}

/// A distinct label of at most `most` characters for each wish. One that is such a label is kept.
pub fn distinct(wishes: &[&str], most: usize) -> Vec<String> {
    let mut taken = HashSet::new();
    let is_fine = |wish: &str| (1..=most).contains(&wish.len()) && label(wish) == wish;
    let kept = Vec::from_iter(wishes.iter().map(|it| is_fine(it) && taken.insert(it.to_string())));
    let name = |(wish, is_kept): (&&str, bool)| {
        let base = Some(label(wish)).filter(|it| !it.is_empty()).unwrap_or("broker".into());
        let mut suffix = String::new();
        for number in 2.. {
            let name = base[..base.len().min(most - suffix.len())].trim_end_matches('-');
            if is_kept || taken.insert(format!("{name}{suffix}")) {
                suffix.insert_str(0, name);
                break;
            }
            suffix = format!("-{number}");
        }
        suffix
    };
    wishes.iter().zip(kept).map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_apart() {
        let wishes = ["Hub_A", "hub-a", "hub.a", "中", "-", "longer-than-that", "longer-than-this"];
        let names = ["hub-a-2", "hub-a", "hub-a-3", "broker", "broker-2", "longer-th", "longer-2"];
        assert_eq!(distinct(&wishes, 9), names);
    }
}
