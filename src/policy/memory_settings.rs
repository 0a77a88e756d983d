//! The arguments and variables that are known to drive a program's GPU memory.

/// In a name, also inside a longer word.
const FRAGMENTS: &[&str] = &[
    "accum",
    "backbone",
    "batch",
    "bf16",
    "checkpointing",
    "config",
    "context",
    "depth",
    "dtype",
    "fp16",
    "fp8",
    "frames",
    "height",
    "hidden",
    "imgsz",
    "layer",
    "length",
    "lora",
    "maxlen",
    "model",
    "offload",
    "optim",
    "precision",
    "quant",
    "resolution",
    "seqlen",
    "size",
    "tokens",
    "width",
];
/// In a name, as a word of its own.
const WORDS: &[&str] = &[
    "amp",
    "arch",
    "architecture",
    "beam",
    "beams",
    "bits",
    "bs",
    "bsz",
    "cfg",
    "channels",
    "chunk",
    "conf",
    "crop",
    "ctx",
    "dim",
    "embd",
    "encoder",
    "envs",
    "heads",
    "len",
    "mem",
    "memory",
    "net",
    "network",
    "patch",
    "res",
    "seq",
    "shape",
    "sz",
    "variant",
];
/// Whole names.
const NAMES: &[&str] = &["b", "c", "m", "checkpoint", "ckpt", "weights"];
/// A name that ends so is harmless whatever it starts with, as in `--model.learning_rate`.
const HARMLESS_ENDINGS: &[&str] = &[
    "decay",
    "dropout",
    "epochs",
    "learning_rate",
    "lr",
    "momentum",
    "seed",
    "step_size",
    "warmup",
];
/// With one of these words and a value that is no number, a name says where a result goes, as in `--save-model-dir`.
const RESULT_WORDS: &[&str] = &["log", "logs", "out", "output", "save", "wandb"];
/// A value with such an ending is a program or a configuration file.
const FILE_ENDINGS: &[&str] = &[
    ".cfg", ".conf", ".gin", ".ini", ".ipynb", ".json", ".jsonnet", ".py", ".sh", ".toml", ".yaml",
    ".yml",
];

/// `name` is a flag's or a variable's, and is empty for a positional argument.
pub fn drives_memory(name: &str, value: &str) -> bool {
    let name = name
        .trim_start_matches('-')
        .to_ascii_lowercase()
        .replace(['-', '.'], "_");
    let value = value.to_ascii_lowercase();
    let is_number = value.parse::<f64>().is_ok();
    let is_file = FILE_ENDINGS.iter().any(|ending| value.ends_with(ending));
    if name.is_empty() {
        // Any other word may name a model or a subcommand.
        let is_path = value.starts_with(['/', '.']) || value.contains("://");
        return is_file || !is_path && !is_number;
    }
    let has_word = |list: &[&str]| name.split('_').any(|word| list.contains(&word));
    let ends_in = |ending: &&str| {
        name.strip_suffix(ending)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('_'))
    };
    if HARMLESS_ENDINGS.iter().any(ends_in) || has_word(RESULT_WORDS) && !is_number {
        return false;
    }
    is_file
        || NAMES.contains(&name.as_str())
        || has_word(WORDS)
        || FRAGMENTS.iter().any(|fragment| name.contains(fragment))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drives(setting: &str) -> bool {
        let (name, value) = setting.split_once('=').unwrap_or(("", setting));
        drives_memory(name, value)
    }

    #[test]
    fn batch_model_length_and_configuration_drive_memory() {
        let settings = "--per_device_train_batch_size=8 BATCHSIZE=8 -b=8 --bs=8 model.name=x MODEL_ID=x --arch=resnet50 \
            --max-seq-len=512 --max_output_len=512 --max_new_tokens=9 --config=a --params=/c/a.YAML -u=train.py -m=pkg.train \
            --output_resolution=4096 --out_channels=64 --output-size=9 \
            --imgsz=640 --n_embd=768 --fp16= --checkpoint=/m/a.pt resnet50 meta-llama/Llama-3-8B /c/a.toml";
        for setting in settings.split_whitespace() {
            assert!(drives(setting), "{setting}");
        }
    }

    #[test]
    fn rates_seeds_and_places_for_results_do_not() {
        let settings = "--lr=0.1 --learning_rate=1e-4 SEED=1 --weight-decay=0.1 --epochs=9 --fold=2 --dropout=0.1 --resume=x \
            --config.learning_rate=0.1 --model.lr=0.1 optimizer.weight_decay=0 \
            --output_dir=/o/1 --checkpoint-dir=/o/1 --save-model-dir=/o/1 --out=/o/1.json --step-size=3 0.01 42 /data/1 s3://b/1";
        for setting in settings.split_whitespace() {
            assert!(!drives(setting), "{setting}");
        }
    }
}
