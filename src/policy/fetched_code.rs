//! Whether a command fetches code as it starts, so that the same spec may run another program next time.

use crate::frameworks::Sign::{self, Flag, Image, Runs, Variable};
use crate::frameworks::{Invocation, Program};

/// Each fetches whatever is newest.
#[rustfmt::skip]
const UPDATES: &[Sign] = &[
    Runs("git submodule --remote"), Runs("hg pull"), Runs("hg clone"),
    Runs("svn checkout"), Runs("svn co"), Runs("svn update"), Runs("svn up"), Runs("svn export"),
    Runs("git-sync"), Image("git-sync"), Variable("GITSYNC_REPO"), Variable("GIT_SYNC_REPO"), Runs("gitpuller"),
    Runs("conda update"), Runs("conda env create"), Runs("mamba env create"), Runs("poetry update"),
    Runs("clearml-agent execute"), Flag("--upgrade-package"),
];
/// These fetch a branch, unless some command of git's names a commit or a version.
const CLONES: [&str; 3] = ["git clone", "git fetch", "gh repo clone"];
/// The last word stands before the packages.
const INSTALLERS: [&str; 10] = [
    "pip install",
    "uv pip install",
    "uv tool install",
    "uv add",
    "pipx install",
    "poetry add",
    "conda install",
    "mamba install",
    "micromamba install",
    "npm install",
];
/// An installer's options whose value is no package.
const INSTALLERS_OPTIONS: &str = "-i --index-url --extra-index-url -f --find-links -t --target -c --constraint \
    --channel -n --name -p --prefix --python --root --cache-dir --trusted-host --timeout --default-timeout \
    --retries --proxy --progress-bar --root-user-action --only-binary --no-binary";
/// They install, and are not run.
const BUILD_TOOLS: [&str; 4] = ["pip", "setuptools", "wheel", "uv"];
/// The first operand is the package or the project that they fetch and run.
const RUNNERS: [&str; 3] = ["uvx", "pipx run", "npx"];
/// These fetch a project if they are given its URL.
const URL_RUNNERS: [&str; 4] = ["uv run", "mlflow run", "nextflow run", "wandb launch"];
const DOWNLOADERS: [&str; 13] = [
    "curl",
    "wget",
    "aria2c",
    "aws s3",
    "gsutil",
    "gcloud storage",
    "azcopy",
    "s5cmd",
    "s3cmd",
    "rclone",
    "mc",
    "rsync",
    "scp",
];
/// Images that run this program on their arguments.
const ENTRY_POINTS: [(Sign, &str); 4] = [
    (Image("git"), "git"),
    (Image("curl"), "curl"),
    (Image("aws-cli"), "aws"),
    (Image("rclone"), "rclone"),
];
const CODE_ENDINGS: [&str; 11] = [
    "py", "sh", "ipynb", "whl", "pex", "pyz", "jar", "jl", "R", "yaml", "yml",
];
const ARCHIVE_ENDINGS: [&str; 7] = ["tar", "gz", "tgz", "bz2", "xz", "zst", "zip"];
/// As the name of a folder or an archive.
const CODE_NAMES: [&str; 10] = [
    "code", "src", "source", "scripts", "repo", "heads", "main", "master", "tarball", "zipball",
];
const INTERPRETERS: [&str; 4] = ["sh", "bash", "zsh", "python"];

pub fn fetches_code(program: &Program) -> bool {
    let mut runs = program.invocations().to_vec();
    for (image, name) in ENTRY_POINTS {
        if program.shows(&[image]) {
            let (path, arguments) = (name.into(), program.argv.0.clone());
            runs.insert(0, Invocation { path, arguments });
        }
    }
    let clones = runs
        .iter()
        .any(|run| CLONES.iter().any(|clone| run.is(clone)));
    program.shows(UPDATES)
        || runs.iter().any(|run| run.is("git pull"))
        || clones && !runs.iter().any(pins_a_revision)
        || runs.iter().any(takes_newest_package)
        || runs.iter().any(runs_a_download)
        || downloads_code(&runs)
}

/// A commit, or a version's tag, which is trusted as an image's is.
pub fn is_fixed_revision(name: &str) -> bool {
    let name = name.rsplit(['/', '=']).next().unwrap_or(name);
    let is_commit = name.len() >= 7 && name.chars().all(|c| c.is_ascii_hexdigit());
    let version = name.strip_prefix('v').unwrap_or(name);
    let is_version = version.starts_with(|c: char| c.is_ascii_digit())
        && version.contains('.')
        && !version.ends_with(".x");
    is_commit || is_version
}

fn pins_a_revision(run: &Invocation) -> bool {
    let before = [
        "checkout", "switch", "--detach", "--hard", "-b", "--branch", "-q",
    ];
    let is_pin = |pair: &[String]| {
        (before.contains(&pair[0].as_str()) || pair[1].starts_with("--branch="))
            && is_fixed_revision(&pair[1])
    };
    run.is("git") && run.arguments.windows(2).any(is_pin)
}

/// The arguments after the pattern's last word.
fn arguments_after<'a>(run: &'a Invocation, pattern: &str) -> Option<&'a [String]> {
    let last = pattern.split(' ').skip(1).last();
    let at = run
        .arguments
        .iter()
        .position(|word| Some(word.as_str()) == last);
    run.is(pattern)
        .then(|| &run.arguments[at.map_or(0, |at| at + 1)..])
}

fn operands(arguments: &[String]) -> Vec<&str> {
    let mut operands = Vec::new();
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        let is_redirection = word.trim_start_matches(['1', '2']).starts_with('>');
        if word == ">" || INSTALLERS_OPTIONS.split(' ').any(|option| option == word) {
            words.next();
        } else if !word.starts_with('-') && !is_redirection {
            operands.push(word.as_str());
        }
    }
    operands
}

fn takes_newest_package(run: &Invocation) -> bool {
    let has = |flag: &str| run.arguments.iter().any(|word| word == flag);
    if has("--no-index") || has("--require-hashes") || has("--offline") {
        return false;
    }
    let given_to = |patterns: &[&str]| {
        let arguments = patterns
            .iter()
            .find_map(|known| arguments_after(run, known));
        operands(arguments.unwrap_or_default())
    };
    let installed = given_to(&INSTALLERS);
    // What a file of requirements pins cannot be seen.
    let reads_a_list = !installed.is_empty() && (has("-r") || has("--requirement"));
    let mut pairs = run.arguments.windows(2);
    reads_a_list
        || installed.into_iter().any(may_change)
        || given_to(&RUNNERS).into_iter().take(1).any(may_change)
        || given_to(&URL_RUNNERS).into_iter().take(1).any(is_remote)
        || run.is("uv run") && pairs.any(|pair| pair[0] == "--with" && may_change(&pair[1]))
}

fn may_change(package: &str) -> bool {
    if package.contains("git+") {
        let address = package.split('#').next().unwrap_or(package);
        return !address.rsplit('@').next().is_some_and(is_fixed_revision);
    }
    let is_local = package.starts_with(['.', '/', '~']) || package.ends_with('/');
    let version = package.rsplit(['=', '@']).next().unwrap_or_default();
    let is_pinned = version != package
        && version.starts_with(|c: char| c.is_ascii_digit())
        && !package.contains(['<', '>', '~', '!', '*']);
    !(is_local || is_pinned || package.ends_with(".whl") || BUILD_TOOLS.contains(&package))
}

/// A URL, `host:path` or `remote:bucket`.
fn is_remote(word: &str) -> bool {
    !word.starts_with(['-', '/']) && word.contains(':') && !word.contains(' ')
}

/// As in `bash <(curl URL)` and `sh -c "$(curl URL)"`.
fn runs_a_download(run: &Invocation) -> bool {
    let inner = run.path.strip_prefix("<(").or(run.path.strip_prefix("$("));
    inner.is_some_and(|inner| DOWNLOADERS.contains(&inner))
}

fn downloads_code(runs: &[Invocation]) -> bool {
    let mut places = Vec::new();
    let mut folder = "";
    for (index, run) in runs.iter().enumerate() {
        if let Some((source, targets)) = download(run) {
            let address = source.split(['?', '#']).next().unwrap_or(source);
            let next = runs[index + 1..].iter().take(2);
            let mut next = next.skip_while(|run| run.is("sudo"));
            if is_code(address)
                || targets
                    .iter()
                    .any(|target| has_ending(target, &CODE_ENDINGS))
                || next.next().is_some_and(reads_its_program)
            {
                return true;
            }
            if is_folder_or_archive(address) {
                places.extend(targets.into_iter().chain([address]).map(stem));
                places.retain(|place| !place.is_empty());
            }
        } else if run.is("cd") {
            folder = run.arguments.first().map_or("", String::as_str);
        } else if has_ending(&run.path, &CODE_ENDINGS) {
            let start = if run.path.starts_with('/') {
                ""
            } else {
                folder
            };
            let mut parts = start.split('/').chain(run.path.split('/'));
            if parts.any(|part| places.contains(&part)) {
                return true;
            }
        }
    }
    false
}

/// Where from, and the other operands. Absent for an upload.
fn download(run: &Invocation) -> Option<(&str, Vec<&str>)> {
    DOWNLOADERS.iter().find(|pattern| run.is(pattern))?;
    let words = run.arguments.iter().map(String::as_str);
    let words: Vec<_> = words.filter(|word| !word.starts_with('-')).collect();
    if run.is("curl") || run.is("wget") {
        let sends = ["-T", "--upload-file", "-F", "-d", "--data"];
        if run
            .arguments
            .iter()
            .any(|word| sends.contains(&word.as_str()))
        {
            return None;
        }
        let is_url = |word: &&&str| word.contains("://") || word.starts_with('$');
        let source = *words.iter().find(is_url)?;
        let targets = words.into_iter().filter(|word| *word != source);
        return Some((source, targets.collect()));
    }
    let from_first_path = words
        .iter()
        .position(|word| word.contains(['/', ':', '.']))?;
    let (source, targets) = words[from_first_path..].split_first()?;
    // MinIO's client names a server by an alias.
    let is_alias = run.is("mc") && !source.starts_with(['/', '.']);
    (is_remote(source) || is_alias).then(|| (*source, targets.to_vec()))
}

/// From its standard input.
fn reads_its_program(run: &Invocation) -> bool {
    let first = run.arguments.first();
    INTERPRETERS.contains(&run.name()) && first.is_none_or(|word| word == "-" || word == "-s")
}

fn is_code(address: &str) -> bool {
    let mut parts = address.split(['/', ':']).skip(1);
    has_ending(address, &CODE_ENDINGS)
        || is_folder_or_archive(address) && parts.any(|part| CODE_NAMES.contains(&stem(part)))
}

fn is_folder_or_archive(address: &str) -> bool {
    let name = address.rsplit('/').next().unwrap_or(address);
    !name.contains('.') || has_ending(name, &ARCHIVE_ENDINGS)
}

fn has_ending(path: &str, endings: &[&str]) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, ending)| endings.contains(&ending))
}

/// The last name in a path, without its endings.
fn stem(path: &str) -> &str {
    let name = path.trim_end_matches(['/', '*']).rsplit('/').next();
    name.and_then(|name| name.split('.').next()).unwrap_or(path)
}
