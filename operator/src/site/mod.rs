//! The operator as the agent of a site: it joins the network of another cluster, and learns from
//! there what to run.

mod attend;
mod standing;

pub use self::{
    attend::{INVITATION_PERIOD, attend},
    standing::{Standing, is_on_its_way},
};
