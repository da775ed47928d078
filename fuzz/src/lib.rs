//! What must hold for any input to the parsers of `spanmq-api`.
//!
//! The product's workspace builds this as a test too, which lints it and runs the seeds.

pub mod name;
pub mod packed;
pub mod selector;

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    fn run_seeds(target: &str, check: fn(&[u8])) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds").join(target);
        let seeds = fs::read_dir(folder).unwrap().map(|seed| fs::read(seed.unwrap().path()));
        assert!(seeds.map(|seed| check(&seed.unwrap())).count() > 0);
    }

    #[test]
    fn the_seeds_pass() {
        run_seeds("name", super::name::check);
        run_seeds("packed", super::packed::check);
        run_seeds("selector", super::selector::check);
    }
}
