//! Spring's `${name}` and `${name:default}`, which may nest.

use std::collections::HashMap;

/// In one value, with those in the values that it leads to.
const MAX_PLACEHOLDERS: usize = 100;
const MAX_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Placeholders(pub HashMap<String, String>);

impl Placeholders {
    pub fn expand(&self, text: &str) -> Result<String, String> {
        self.expand_within(text, &mut { MAX_PLACEHOLDERS })
    }

    fn expand_within(&self, mut rest: &str, allowed: &mut usize) -> Result<String, String> {
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("${")
            && let Some(end) = outside_braces(after, '}')
        {
            *allowed =
                allowed.checked_sub(1).ok_or("its placeholders go in a circle, or are too many")?;
            let inner = &after[..end];
            let colon = outside_braces(inner, ':');
            let name = self.expand_within(&inner[..colon.unwrap_or(end)], allowed)?;
            let value = self.0.get(&name).map(String::as_str).or(colon.map(|at| &inner[at + 1..]));
            // The name as written, since what a nested one has become may be a password.
            let missing = || format!("${{{inner}}} has no value; give it one with -D NAME=VALUE");
            text += before;
            text += &self.expand_within(value.ok_or_else(missing)?, allowed)?;
            rest = &after[end + 1..];
            if text.len() > MAX_BYTES {
                return Err("its placeholders make it too long".into());
            }
        }
        Ok(text + rest)
    }
}

/// Where `wanted` first stands outside any pair of braces.
fn outside_braces(text: &str, wanted: char) -> Option<usize> {
    let mut depth = 0_usize;
    text.find(|letter| {
        let is_found = letter == wanted && depth == 0;
        match letter {
            '{' => depth += 1,
            '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_found
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_nest_and_are_bounded() {
        let large = "x".repeat(40_000);
        let values = [("site", "eu"), ("eu.host", "${h:mq}"), ("a", "${a}${a}"), ("large", &large)];
        let all = Placeholders(values.map(|(name, value)| (name.into(), value.into())).into());
        assert_eq!(all.expand("tcp://${${site}.host}:${port:${p:1}}").unwrap(), "tcp://mq:1");
        assert_eq!(all.expand("${url:tcp://a:1} ${site:us} ${").unwrap(), "tcp://a:1 eu ${");
        assert!(all.expand("${b}").unwrap_err().starts_with("${b} has no value"));
        assert!(all.expand("${a}").unwrap_err().contains("circle"));
        assert!(all.expand("${large}${large}").unwrap_err().contains("too long"));
    }
}
