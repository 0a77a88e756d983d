//! Brings the cards to the wanted layout.

pub mod cards;
pub mod changes;
pub mod health;
pub mod modes;
pub mod original_layouts;
pub mod reconciler;
pub mod role;
