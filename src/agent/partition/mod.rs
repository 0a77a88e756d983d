//! Brings the cards to the wanted layout.
//!
//! The `reconciler` is the loop. It reaches the driver only through `card_port`, and `changes`,
//! `modes` and `role` make its decisions.

mod card_calls;
pub mod card_port;
mod cards;
mod changes;
pub mod health;
pub mod layout_file;
pub mod live_cards;
pub mod modes;
pub mod original_layouts;
pub mod reconciler;
pub mod role;
