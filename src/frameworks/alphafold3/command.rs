//! What a container's command asks of `run_alphafold.py`, which reads its flags with absl.

use super::DEFAULT_BUCKETS;
use crate::frameworks::{Program, SimpleCommand};

pub const SCRIPT: &str = "run_alphafold.py";

/// Programs that prepare and tidy up, and surely use no GPU.
const CHORES: &str = "[ aws cat cd chmod cp date done echo exit export fi find for gcloud gsutil gzip ln ls mkdir \
    mv rm rsync set tar tee test touch";
/// These change the memory that an input of one size takes.
const SHAPING_VALUES: [&str; 2] = ["flash_attention_implementation", "num_diffusion_samples"];
const SHAPING_SWITCHES: [&str; 2] = ["save_embeddings", "save_distogram"];
const DEFAULT_SAMPLES: u32 = 5;

pub struct Command {
    calls: Vec<Call>,
    /// Some other program runs too, which could use the GPU.
    does_more: bool,
    shape: String,
}

pub enum InputPath {
    File(String),
    Folder(String),
}

/// A run of the script, or of something that takes its flags.
struct Call(SimpleCommand);

/// The name and any attached value of `--name=value`, `-name=value`, `--name` or `-name`.
pub fn split_flag(word: &str) -> Option<(&str, Option<&str>)> {
    let flag = word.strip_prefix("--").or_else(|| word.strip_prefix('-'))?;
    Some(match flag.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (flag, None),
    })
}

fn flag_name(word: &str) -> Option<&str> {
    split_flag(word).map(|(name, _)| name)
}

fn names_script(words: &[String]) -> bool {
    words
        .iter()
        .any(|word| word.ends_with(SCRIPT) || word == "run_alphafold")
}

/// Whether a shell or `find` could make this word run another program.
fn may_hide_a_program(word: &str) -> bool {
    word.starts_with("-exec")
        || word.contains(['`', ';', '|', '&', '\n'])
        || ["$(", "<(", ">("].iter().any(|mark| word.contains(mark))
}

fn is_chore(command: &SimpleCommand) -> bool {
    match command.program_name() {
        Some(name) => CHORES.split(' ').any(|chore| chore == name),
        // The image's entry point may run a flag's value.
        None => !command.0.iter().any(|word| word.starts_with('-')),
    }
}

impl Call {
    /// A wrapper, or the image's entry point, is known by the flags that it is given.
    fn is_one(SimpleCommand(words): &SimpleCommand) -> bool {
        let is_ours = |name: &str| {
            [
                "run_inference",
                "run_data_pipeline",
                "json_path",
                "input_dir",
            ]
            .contains(&name.trim_start_matches("no"))
        };
        names_script(words) || words.iter().filter_map(|word| flag_name(word)).any(is_ours)
    }

    fn words(&self) -> &[String] {
        let SimpleCommand(words) = &self.0;
        words
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.0.flag(|word| flag_name(word) == Some(name))
    }

    /// Whether it is surely the script itself that reads these flags.
    fn is_direct(&self) -> bool {
        self.words()
            .first()
            .is_some_and(|word| word.starts_with('-'))
            || names_script(self.words())
    }

    /// Whether this word could stand for any flags.
    fn is_opaque(&self, index: usize) -> bool {
        let is_path =
            |word: &str| !word.contains('=') && (word.ends_with("_path") || word.ends_with("_dir"));
        let word = &self.words()[index];
        flag_name(word) == Some("flagfile")
            || word.starts_with('$') && index > 0 && !is_path(&self.words()[index - 1])
    }

    /// The last mention wins. Absent where a flag file or a variable has the last word.
    fn switch(&self, name: &str, default: bool) -> Option<bool> {
        for (index, word) in self.words().iter().enumerate().rev() {
            if self.is_opaque(index) {
                return None;
            }
            match split_flag(word) {
                Some((flag, None)) if flag == name => return Some(true),
                Some((flag, None)) if flag.strip_prefix("no") == Some(name) => return Some(false),
                Some((flag, Some(value))) if flag == name => {
                    return match value.to_ascii_lowercase().as_str() {
                        "true" | "t" | "1" => Some(true),
                        "false" | "f" | "0" => Some(false),
                        _ => None,
                    };
                }
                _ => {}
            }
        }
        Some(default)
    }

    fn may_use_gpu(&self) -> bool {
        let is_on_cpu = self.value("jax_backend") == Some("cpu")
            && !(0..self.words().len()).any(|index| self.is_opaque(index));
        // Some forks search on the GPU.
        let mut flags = self.words().iter().filter_map(|word| flag_name(word));
        flags.any(|name| name.contains("gpu") && name != "gpu_device")
            || self.switch("run_inference", true) != Some(false) && !is_on_cpu
    }

    fn shape(&self) -> String {
        let values = SHAPING_VALUES.map(|name| self.value(name).unwrap_or_default().to_owned());
        let switches =
            SHAPING_SWITCHES.map(|name| (self.switch(name, false) == Some(true)).to_string());
        [values, switches].concat().join(" ")
    }
}

/// Stored workload names hash this, so it is read without quotes, as theirs was.
fn shape_of(program: &Program) -> String {
    let commands = program.unquoted_commands().iter().cloned();
    let calls = commands.filter(Call::is_one).map(Call);
    let shapes: Vec<_> = calls
        .filter(Call::may_use_gpu)
        .map(|call| call.shape())
        .collect();
    shapes.join(";")
}

impl Command {
    pub fn of(program: &Program) -> Self {
        let mut calls = Vec::new();
        let mut does_more = false;
        let mut commands = program.commands();
        if !commands.iter().any(Call::is_one) {
            commands = program.unquoted_commands();
        }
        for command in commands {
            does_more |= command.0.iter().any(|word| may_hide_a_program(word));
            if Call::is_one(command) {
                calls.push(Call(command.clone()));
            } else {
                does_more |= !is_chore(command);
            }
        }
        Self {
            calls,
            does_more,
            shape: shape_of(program),
        }
    }

    fn inferences(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| call.may_use_gpu())
    }

    pub fn needs_no_gpu(&self) -> bool {
        !self.calls.is_empty()
            && self.calls.iter().all(Call::is_direct)
            && !self.does_more
            && self.inferences().next().is_none()
    }

    pub fn searches(&self) -> bool {
        self.calls
            .iter()
            .any(|call| call.switch("run_data_pipeline", true) == Some(true))
    }

    /// Whether all that it does on the GPU follows from its input's size, as with the default flags.
    pub fn is_typical(&self) -> bool {
        let usual = |text: &str| {
            text.parse()
                .is_ok_and(|samples: u32| samples <= DEFAULT_SAMPLES)
        };
        self.inferences()
            .all(|call| call.value("num_diffusion_samples").is_none_or(usual))
    }

    pub fn has_xla_attention(&self) -> bool {
        !self.calls.is_empty()
            && self
                .inferences()
                .all(|call| call.value("flash_attention_implementation") == Some("xla"))
    }

    /// Absent where `--buckets` cannot be read, or differs between calls.
    pub fn buckets(&self) -> Option<Vec<u64>> {
        let mut lists = self.inferences().map(|call| call.value("buckets"));
        let first = lists.next().flatten();
        match first {
            _ if lists.any(|other| other != first) => None,
            None => Some(DEFAULT_BUCKETS.to_vec()),
            Some(list) => list.split(',').map(|bucket| bucket.parse().ok()).collect(),
        }
    }

    /// Absent unless every input is named, and nothing else runs that could change it.
    pub fn inputs(&self) -> Option<Vec<InputPath>> {
        let input = |call: &Call| {
            let file = call
                .value("json_path")
                .map(|path| InputPath::File(path.into()));
            file.or_else(|| {
                call.value("input_dir")
                    .map(|path| InputPath::Folder(path.into()))
            })
        };
        self.inferences()
            .map(input)
            .collect::<Option<Vec<_>>>()
            .filter(|inputs| !inputs.is_empty() && !self.does_more)
    }

    /// Runs that agree in this take the same memory for the same bucket.
    pub fn shape(&self) -> String {
        self.shape.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frameworks::{Argv, SpecEnv};

    fn command(text: &str) -> Command {
        let mut program = Program::of(text, &[("OFF", "false")]);
        program
            .env
            .insert("SECRET".into(), crate::frameworks::SpecValue::Hidden);
        Command::of(&Program::new(program.image, program.argv, program.env))
    }

    #[test]
    fn every_spelling_of_no_inference_needs_no_gpu() {
        for flags in [
            "--norun_inference",
            "-norun_inference",
            "--run_inference=false",
            "-run_inference=False",
            "--run_inference=0",
            "--run_inference='F'",
            "--run_inference=$(OFF)",
            "--run_inference --norun_inference --json_path $SECRET",
            "--flagfile=f --norun_inference",
            "--jax_backend cpu",
        ] {
            for text in [
                flags.to_owned(),
                format!("python /app/{SCRIPT} {flags}"),
                format!("mkdir -p /o && uv run {SCRIPT} \\\n {flags} 2>&1 | tee log"),
            ] {
                let is_named = text.contains(SCRIPT) || text.contains("run_inference");
                assert_eq!(command(&text).needs_no_gpu(), is_named, "{text}");
            }
        }
    }

    #[test]
    fn any_doubt_keeps_the_gpu() {
        for rest in [
            "",
            "--run_inference false",
            "--norun_inference --run_inference",
            "--norun_inference --flagfile f",
            "--norun_inference $MORE",
            "--run_inference=$(SECRET)",
            "--norun_inference --use_mmseqs_gpu",
            "# --norun_inference",
            "--norun_inference; python run_alphafold.py --norun_data_pipeline",
            "--norun_inference && bash infer.sh",
            "--norun_inference && echo '# next' && python run_alphafold.py",
            "--norun_inference && find /out -exec infer.sh {} +",
            "--norun_inference && echo $(infer.sh)",
            "--norun_inference && python search_and_more.py --norun_inference",
            "--jax_backend=cpu $MORE",
            "--norun_inference && aws s3 cp s3://b/infer.sh - | bash",
            "--norun_inference && cat infer.sh | env sh -s echo",
            "--norun_inference && cat <(infer.sh)",
            "--norun_inference && ./mode=gpu.sh",
            "--norun_inference && sh -c 'ls; infer.sh'",
            "--norun_inference && echo it's done",
            "--norun_inference # search \\\ninfer.sh",
        ] {
            assert!(
                !command(&format!("python {SCRIPT} {rest}")).needs_no_gpu(),
                "{rest}"
            );
        }
    }

    #[test]
    fn arguments_after_a_script_count_only_where_it_passes_them_on() {
        let needs_no_gpu = |script: &str| {
            let argv = ["sh", "-c", script, "sh", "--norun_inference"].map(String::from);
            let program = Program::new(String::new(), Argv(argv.into()), SpecEnv::new());
            Command::of(&program).needs_no_gpu()
        };
        assert!(needs_no_gpu("python run_alphafold.py \"$@\""));
        assert!(!needs_no_gpu("python run_alphafold.py"));
    }

    #[test]
    fn a_call_that_is_handed_to_a_wrapper_in_one_argument_is_read() {
        let wrapped =
            command("/entrypoint.sh 'python run_alphafold.py --json_path=a --buckets=300'");
        assert_eq!(wrapped.buckets(), Some(vec![300]));
        assert!(wrapped.inputs().is_some());
    }

    #[test]
    fn the_shape_is_the_one_in_stored_names() {
        let script = "echo 'starting run_alphafold.py now'\nrun_alphafold.py --save_embeddings";
        assert_eq!(command(script).shape(), "  false false;  true false");
    }

    #[test]
    fn buckets_are_the_commands_or_unknown() {
        assert_eq!(
            command("run_alphafold.py --buckets 300,900").buckets(),
            Some(vec![300, 900])
        );
        assert_eq!(
            command("run_alphafold.py").buckets(),
            Some(DEFAULT_BUCKETS.to_vec())
        );
        assert_eq!(
            command("run_alphafold.py --buckets=$(SECRET)").buckets(),
            None
        );
    }
}
