//! A trace's runs, sized by migfit's rule and by simpler ones.

pub mod rules;
pub mod score;
