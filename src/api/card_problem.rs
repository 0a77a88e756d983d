//! Why a card refuses a change, or takes no new pod.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CardProblem {
    NoPermission,
    NoCdiSpec,
    MigSwitch,
    InUse,
    // It has fallen off the bus.
    Lost,
    // The driver asks for a GPU reset or a reboot.
    ResetRequired,
    BadMemory,
    // A driver call on it has not returned.
    Hung,
    // With MIG off the driver lists none, and the catalogue lacks the card.
    NoProfiles,
    // An XID that is none of the above.
    Xid,
    // Named by a later release.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub cause: Option<CardProblem>,
    pub text: String,
}

impl Problem {
    pub fn new(cause: CardProblem, text: impl Into<String>) -> Self {
        Self {
            cause: Some(cause),
            text: text.into(),
        }
    }
}

impl CardProblem {
    /// For the status of an agent that stored only the text.
    pub fn named_in(text: &str) -> Option<Self> {
        let known = [
            ("permission", Self::NoPermission),
            ("CDI", Self::NoCdiSpec),
            ("turn MIG", Self::MigSwitch),
            ("in use", Self::InUse),
        ];
        let mut named = known.into_iter().filter(|(words, _)| text.contains(words));
        named.next().map(|(_, problem)| problem)
    }
}
