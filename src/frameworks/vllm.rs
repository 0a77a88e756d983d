//! vLLM fills a share of its device with a cache, whatever its size, so a peak is a reservation.

use super::{Descriptor, EnvSettings, Framework, LaunchContext, PLAIN};

pub(super) const VLLM: Descriptor = Descriptor {
    framework: Framework::Vllm,
    words: &["vllm"],
    files: &["/vllm/"],
    out_of_memory: &[
        "No available memory for the cache blocks",
        "larger than the available KV cache",
    ],
    reserves: |_| true,
    adjust: |context, settings| warn_of_share("--gpu-memory-utilization", context, settings),
    ..PLAIN
};

/// A share that suited a whole card is much less on a slice.
pub(super) fn warn_of_share(
    flag: &str,
    LaunchContext {
        program,
        device,
        largest,
        ..
    }: LaunchContext,
    settings: &mut EnvSettings,
) {
    let share = program
        .flag(flag)
        .and_then(|text| text.parse::<f64>().ok())
        .filter(|share| (0.0..=1.0).contains(share));
    if let Some((share, device)) = share
        .zip(device)
        .filter(|(_, device)| Some(device.memory) != largest)
    {
        settings.warn(format!(
            "with {flag} {share} it uses only {} of its device",
            device.memory.times(share)
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::{Learned, Program, says_out_of_memory, settings};

    #[test]
    fn nothing_is_set_and_its_own_share_is_spelt_out() {
        let program = Program::of("vllm serve m --gpu-memory-utilization 0.45", &[]);
        let settings = settings(
            Some(Framework::Vllm),
            LaunchContext::on(40192, &program, &Learned::default()),
        );
        assert_eq!(settings.set, []);
        assert!(
            settings.warnings[0].contains("only 17.7 GiB"),
            "{settings:?}"
        );
        assert!(says_out_of_memory(
            "ValueError: No available memory for the cache blocks."
        ));
    }
}
