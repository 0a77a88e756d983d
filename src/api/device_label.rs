//! How people, annotations and run records name a node's devices.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::device::Slice;

/// `gpu0/1g.10gb@3`, or `gpu0` for a card with MIG off.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceLabel {
    pub card_index: u32,
    pub slice: Option<Slice>,
}

impl DeviceLabel {
    fn parse(text: &str) -> Option<Self> {
        let (card, slice) = match text.split_once('/') {
            Some((card, slice)) => (card, Some(slice.parse().ok()?)),
            None => (text, None),
        };
        let card_index = card.strip_prefix("gpu")?.parse().ok()?;
        Some(Self { card_index, slice })
    }
}

impl fmt::Display for DeviceLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.slice {
            Some(slice) => write!(f, "gpu{}/{slice}", self.card_index),
            None => write!(f, "gpu{}", self.card_index),
        }
    }
}

// Labels joined by spaces. It is kept as text, so that a record that someone has edited still opens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct DeviceLabels(String);

impl DeviceLabels {
    pub fn join<'a>(labels: impl IntoIterator<Item = &'a String>) -> Self {
        let labels: Vec<_> = labels.into_iter().map(String::as_str).collect();
        Self(labels.join(" "))
    }

    /// Passes over a word that is no label.
    pub fn iter(&self) -> impl Iterator<Item = DeviceLabel> {
        self.0.split(' ').filter_map(DeviceLabel::parse)
    }
}

impl fmt::Display for DeviceLabels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn labels_are_stored_as_one_string_and_read_back() {
        let labels = [(0, None), (11, "1g.10gb@3".parse().ok())]
            .map(|(card_index, slice)| DeviceLabel { card_index, slice });
        let joined = DeviceLabels::join(&labels.each_ref().map(ToString::to_string));
        assert_eq!(json!(joined), "gpu0 gpu11/1g.10gb@3");
        assert_eq!(joined.iter().collect::<Vec<_>>(), labels);
    }

    #[test]
    fn text_that_holds_no_label_opens_and_names_no_device() {
        let edited: DeviceLabels = serde_json::from_value(json!("gpu0/what card1")).unwrap();
        assert_eq!(edited.iter().count(), 0);
        assert_eq!(edited.to_string(), "gpu0/what card1");
    }
}
