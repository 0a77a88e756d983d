//! Programs that do not fail when the GPU's memory runs out. No retry would mend too small a device for them.

use self::OomHandling::{CarriesOn, ScalesBatch, Spills};
use super::Sign::{Flag, FlagHas, Image, Runs, Variable};
use super::{Program, Sign};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OomHandling {
    /// It turns on unified memory from within, so the device shows nothing of its need.
    Spills,
    /// It picks its batch size to suit the device, so its peak shows only what it was given.
    ScalesBatch,
    /// It skips the work, or moves it to the CPU, and exits with 0.
    CarriesOn,
}

/// The first row that matches decides.
#[rustfmt::skip]
const PROGRAMS: &[(OomHandling, &[Sign])] = &[
    (Spills, &[Runs("colabfold_batch"), Runs("colabfold.batch"), Image("colabfold"), Image("localcolabfold")]),
    (Spills, &[Runs("cudf.pandas")]),
    // llama.cpp
    (Spills, &[Variable("GGML_CUDA_ENABLE_UNIFIED_MEMORY")]),
    // Ultralytics and lm-evaluation-harness
    (ScalesBatch, &[FlagHas("batch", "-1"), FlagHas("--batch", "-1"), FlagHas("--batch-size", "-1")]),
    (ScalesBatch, &[FlagHas("--batch-size", "auto")]),
    // Lightning
    (ScalesBatch, &[Flag("--auto-scale-batch-size"), Flag("--trainer.auto-scale-batch-size")]),
    (CarriesOn, &[Runs("boltz"), Runs("boltz.main"), Image("boltz"), Image("boltz2")]),
    (CarriesOn, &[Runs("protenix"), Image("protenix"), Image("diffdock")]),
    (CarriesOn, &[Runs("fairseq*")]),
    (CarriesOn, &[Runs("comfy launch"), Image("comfyui")]),
    (CarriesOn, &[Runs("nnUNetv2_predict")]),
    // Transformers, which halves the batch, or puts layers on the CPU
    (CarriesOn, &[Flag("--auto-find-batch-size")]),
    (CarriesOn, &[FlagHas("--device-map", "auto"), FlagHas("--model-args", "device_map=auto")]),
];

pub fn oom_handling(program: &Program) -> Option<OomHandling> {
    let (handling, _) = PROGRAMS.iter().find(|(_, signs)| program.shows(signs))?;
    Some(*handling)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_are_known_by_command_image_flag_or_variable() {
        for (image, script, expected) in [
            ("", "colabfold_batch /in /out", Some(Spills)),
            ("lab/localcolabfold:1", "run", Some(Spills)),
            ("", "python -m cudf.pandas etl.py", Some(Spills)),
            ("", "GGML_CUDA_ENABLE_UNIFIED_MEMORY=1 run", Some(Spills)),
            ("", "yolo train batch=-1", Some(ScalesBatch)),
            ("", "python train.py --batch-size -1", Some(ScalesBatch)),
            ("", "lm_eval --batch_size auto:4", Some(ScalesBatch)),
            ("", "boltz predict /in", Some(CarriesOn)),
            ("lab/boltz:2.2.1", "", Some(CarriesOn)),
            ("", "fairseq-train data", Some(CarriesOn)),
            ("", "nnUNetv2_predict -i in", Some(CarriesOn)),
            ("", "python run.py --auto_find_batch_size", Some(CarriesOn)),
            ("", "python run.py --device-map=auto", Some(CarriesOn)),
            ("", "python plot.py /data/boltz/out", None),
            ("", "yolo train batch=16", None),
            ("", "lm_eval --batch_size 8", None),
            ("lab/boltzmann:1", "python lattice_boltzmann.py", None),
        ] {
            let mut program = Program::of(script, &[]);
            program.image = image.into();
            assert_eq!(oom_handling(&program), expected, "{image} {script}");
        }
    }
}
