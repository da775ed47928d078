//! How many of the stored bytes each account has published, for its quota.

use foldhash::HashMap;

/// An account's number, and the bytes that it has put in a chunk.
pub type Share = (u32, u32);

#[derive(Default)]
pub struct Owners {
    /// By their numbers, each with its bytes.
    accounts: Vec<(String, u64)>,
    numbers: HashMap<String, u32>,
}

impl Owners {
    pub fn number_of(&mut self, account: &str) -> u32 {
        if let Some(number) = self.numbers.get(account) {
            return *number;
        }
        self.numbers.insert(account.into(), self.accounts.len() as u32);
        self.accounts.push((account.into(), 0));
        self.accounts.len() as u32 - 1
    }

    pub fn bytes_of(&self, account: &str) -> u64 {
        self.numbers.get(account).map_or(0, |number| self.accounts[*number as usize].1)
    }

    /// In the order of their numbers.
    pub fn all(&self) -> &[(String, u64)] {
        &self.accounts
    }

    pub(super) fn change(&mut self, number: u32, change: impl FnOnce(u64) -> u64) {
        if let Some((_, bytes)) = self.accounts.get_mut(number as usize) {
            *bytes = change(*bytes);
        }
    }
}
