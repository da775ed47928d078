//! The names of ServiceAccounts, and whom their tokens are for.

/// For the network with this `NAMESPACE/NAME`.
pub fn token_audience(network: &str) -> String {
    format!("spanmq.io/{network}")
}

/// Whether this is `NAMESPACE/NAME`, in the characters and lengths that Kubernetes allows.
pub fn is_service_account(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let fits = |part: &str, limit: usize, inner: &str| {
        (part.len() <= limit && part.starts_with(is_edge) && part.ends_with(is_edge))
            && part.chars().all(|c| is_edge(c) || inner.contains(c))
    };
    text.split_once('/').is_some_and(|(space, name)| fits(space, 63, "-") && fits(name, 253, "-."))
}

/// What its owner calls a durable subscription that is stored as `NAMESPACE/ACCOUNT/NAME`.
pub fn without_owner(durable: &str) -> &str {
    match durable.match_indices('/').nth(1) {
        Some((at, _)) if is_service_account(&durable[..at]) => &durable[at + 1..],
        _ => durable,
    }
}
