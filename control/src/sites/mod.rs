//! Who may be a site: invitations, and the first cluster's record of who has used them. No IO.

mod invitation;
mod registry;
#[cfg(test)]
mod tests;

pub use self::invitation::{BadInvitation, Invitation, MAX_INVITATION_BYTES};
pub(crate) use self::registry::{Registry, Standing, signer_digest};
