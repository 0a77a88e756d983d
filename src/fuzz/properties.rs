//! What must hold of each parser on any text. `make fuzz` and the seeded tests both call these.

use crate::agent::metering::cgroup::run_id;
use crate::agent::metering::probe_report::ProbeReport;
use crate::agent::metering::process_peaks::ProcessPeaks;
use crate::frameworks::alphafold3::{Command, count_tokens, read_jobs};
use crate::frameworks::{self, DetectedFramework, LaunchContext, Learned, Program, openpi};
use crate::simulation::trace;
use crate::sizing::Outcome;
use crate::units::Mib;

pub fn a_cgroup_file_gives_part_of_itself_or_nothing(text: &str) {
    assert!(run_id(text).is_none_or(|id| id.len() == 16 && text.contains(&id)));
}

pub fn no_shell_string_gets_both_fractions(command: &str, value_of_a: &str) {
    let program = Program::of(command, &[("A", value_of_a)]);
    let learned = Learned::default();
    let framework = frameworks::recognise(&program, DetectedFramework::default());
    let settings = frameworks::settings(framework, LaunchContext::on(9728, &program, &learned));
    let is_fraction = |name: &str, value: &str| name.ends_with("MEM_FRACTION") && !value.is_empty();
    assert!(
        settings
            .set
            .iter()
            .filter(|(name, value)| is_fraction(name, value))
            .count()
            <= 1
    );
    assert!(
        (f64::MIN_POSITIVE..=1.0).contains(&frameworks::pool_share(framework, &program, &learned))
    );
    assert!(openpi::fsdp_devices(&program) > 0);
}

pub fn no_shell_string_that_ends_in_inference_loses_its_gpu(before: &str) {
    let command = Command::of(&Program::of(
        &format!("{before} \npython run_alphafold.py"),
        &[],
    ));
    let _ = (command.buckets(), command.inputs(), command.shape());
    assert!(!command.needs_no_gpu());
}

pub fn an_oom_is_found_after_any_text(before: &str) {
    let text = format!("{before}\nCUDA out of memory. Tried to allocate 3 MiB");
    let found = frameworks::find_oom(&text).and_then(|oom| oom.failed_allocation);
    assert!(found >= Some(Mib(3)));
}

pub fn a_probe_message_claims_no_more_than_the_driver_showed(message: &[u8]) {
    let Some(report) = ProbeReport::parse(message) else {
        return;
    };
    let mut peaks = ProcessPeaks::default();
    let sampled = Mib(9000);
    peaks.sample(&[1], sampled);
    peaks.report(1, report);
    let Some(probed) = peaks
        .allocator_stats(Outcome::Failed)
        .map(|stats| stats.probed)
    else {
        return;
    };
    assert!(
        probed.live_peak <= probed.pool && probed.pool <= sampled && probed.demand() <= sampled
    );
}

pub fn a_smiles_string_has_no_more_tokens_than_characters(smiles: &str) {
    let input = serde_json::json!({"sequences": [{"ligand": {"smiles": smiles}}]}).to_string();
    let tokens = count_tokens(&read_jobs(input.as_bytes()).unwrap()[0], |_| unreachable!());
    assert!(tokens.unwrap_or(0) <= smiles.len() as u64);
}

pub fn a_trace_that_is_read_has_runs_and_no_damaged_name(bytes: &[u8]) {
    let Ok(trace) = trace::parse(bytes) else {
        return;
    };
    assert!(!trace.rows.is_empty());
    for row in &trace.rows {
        assert!(!trace.workloads[row.workload].contains(char::REPLACEMENT_CHARACTER));
        assert!(row.seconds.is_finite() && row.seconds >= 0.0);
    }
}
