//! What an endpoint may see: which events, as which kind, in which version, and without which columns.
//!
//! Invariant: one set of rules, in `select` and `projection`, decides that for every way out. A change or a backfill's
//! row meets them at its place in the stream, through `Entity`. A stored event that goes to another endpoint than it
//! was selected for is read back into a change, and meets them through `Selection`. Last, whatever is sent or stored
//! passes the `Screen`, which applies what reaches back in time: private columns, erased rows and revoked rights.

mod change;
mod entity;
mod erasure;
mod filter;
pub mod mask;
mod projection;
mod render;
mod screen;
mod select;
mod stored;
pub mod value;

pub use change::{Change, Layout};
pub use entity::{Entity, Scope};
pub use erasure::{Erased, Erasure};
pub use projection::Projection;
pub use render::{Heading, Renderer};
pub use screen::{Concealed, Revocation, Screen};
pub use stored::{Selection, Verdict, merge};
