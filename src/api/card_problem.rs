//! The known causes of a card's `problem`, which a GpuNode stores as text.

#[derive(Clone, Copy, Debug, PartialEq, strum::VariantArray)]
pub enum CardProblem {
    NoPermission,
    NoCdiSpec,
    MigSwitch,
    InUse,
}

impl CardProblem {
    /// The agent's message holds these words. Agents of earlier releases wrote the same.
    pub const fn words(self) -> &'static str {
        match self {
            // From the NVML library's own message.
            Self::NoPermission => "permission",
            Self::NoCdiSpec => "CDI",
            Self::MigSwitch => "turn MIG",
            Self::InUse => "in use",
        }
    }

    pub fn named_in(text: &str) -> Option<Self> {
        let mut all = <Self as strum::VariantArray>::VARIANTS.iter().copied();
        all.find(|problem| text.contains(problem.words()))
    }
}
