//! The names of ServiceAccounts.

/// Whether this is `NAMESPACE/NAME`, in the characters and lengths that Kubernetes allows.
#[doc(hidden)]
pub fn is_service_account(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let fits = |part: &str, limit: usize, inner: &str| {
        (part.len() <= limit && part.starts_with(is_edge) && part.ends_with(is_edge))
            && part.chars().all(|c| is_edge(c) || inner.contains(c))
    };
    text.split_once('/').is_some_and(|(space, name)| fits(space, 63, "-") && fits(name, 253, "-."))
}
