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
/// With one of these words, a name is of a result or of the schedule, as in `--save-model-dir` or `--step-size`.
const HARMLESS_WORDS: &[&str] = &["log", "logs", "out", "output", "save", "step", "wandb"];
/// A value with such an ending is a program or a configuration file.
const FILE_ENDINGS: &[&str] = &[
    ".cfg", ".conf", ".gin", ".ini", ".ipynb", ".json", ".jsonnet", ".py", ".sh", ".toml", ".yaml",
    ".yml",
];

/// `name` is a flag's or a variable's, and is empty for a positional argument.
pub fn drives_memory(name: &str, value: &str) -> bool {
    let name = name.trim_start_matches('-').to_ascii_lowercase();
    let value = value.to_ascii_lowercase();
    let has_word = |list: &[&str]| {
        name.split(|c: char| !c.is_ascii_alphanumeric())
            .any(|word| list.contains(&word))
    };
    if FRAGMENTS.iter().any(|fragment| name.contains(fragment)) || has_word(WORDS) {
        return !has_word(HARMLESS_WORDS)
            || ["batch", "len", "tokens", "dim"]
                .iter()
                .any(|part| name.contains(part));
    }
    if name.is_empty() {
        // Any other word may name a model or a subcommand.
        let is_path = value.starts_with(['/', '.']) || value.contains("://");
        if !is_path && value.parse::<f64>().is_err() {
            return true;
        }
    }
    let is_file = FILE_ENDINGS.iter().any(|ending| value.ends_with(ending));
    NAMES.contains(&name.as_str()) || is_file && !has_word(HARMLESS_WORDS)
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
            --imgsz=640 --n_embd=768 --fp16= --checkpoint=/m/a.pt resnet50 meta-llama/Llama-3-8B /c/a.toml";
        for setting in settings.split_whitespace() {
            assert!(drives(setting), "{setting}");
        }
    }

    #[test]
    fn rates_seeds_and_places_for_results_do_not() {
        let settings = "--lr=0.1 --learning_rate=1e-4 SEED=1 --weight-decay=0.1 --epochs=9 --fold=2 --dropout=0.1 --resume=x \
            --output_dir=/o/1 --checkpoint-dir=/o/1 --save-model-dir=/o/1 --out=/o/1.json --step-size=3 0.01 42 /data/1 s3://b/1";
        for setting in settings.split_whitespace() {
            assert!(!drives(setting), "{setting}");
        }
    }
}
