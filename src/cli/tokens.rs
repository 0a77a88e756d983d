//! `migfit tokens`: the size of AlphaFold 3 inputs.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ruzstd::decoding::StreamingDecoder;
use serde::Serialize;
use serde_json::json;

use crate::frameworks::alphafold3::{self, Compression, DEFAULT_BUCKETS, FoldJob};
use crate::text::{decode_unicode, one_line};

#[derive(clap::Args)]
pub struct Args {
    /// Inputs in either dialect, or folders of *.json; - is standard input
    #[arg(required = true, value_name = "FILE|DIR")]
    paths: Vec<PathBuf>,
    /// Print each job's tokens and bucket, not only the largest count
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<TokensFormat>,
    /// The sizes that inputs are padded to, as for run_alphafold.py [default: those of version 3.0.4]
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', default_values_t = DEFAULT_BUCKETS, hide_default_value = true)]
    buckets: Vec<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum TokensFormat {
    Table,
    Json,
}

#[derive(Serialize)]
pub struct TokenCount {
    pub file: String,
    pub name: String,
    tokens: u64,
    pub bucket: u64,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.buckets.is_sorted_by(|a, b| a < b),
        "--buckets must rise from each to the next"
    );
    let mut rows = Vec::new();
    for path in &args.paths {
        rows.extend(count_all(path, &args.buckets)?);
    }
    let largest = rows.iter().map(|row| row.tokens).max().unwrap_or(0);
    super::print(&match args.output {
        None => format!("{largest}\n"),
        Some(TokensFormat::Json) => format!("{:#}\n", json!({"largest": largest, "jobs": rows})),
        Some(TokensFormat::Table) => table(&rows),
    })
}

pub fn count_all(path: &Path, buckets: &[u64]) -> Result<Vec<TokenCount>> {
    let mut rows = Vec::new();
    for file in inputs(path).with_context(|| path.display().to_string())? {
        rows.extend(count(&file, buckets).with_context(|| file.display().to_string())?);
    }
    ensure!(
        !rows.is_empty(),
        "{}: its list of jobs is empty",
        path.display()
    );
    Ok(rows)
}

/// A folder is read as `--input_dir` reads it: its own `*.json`, and no subfolders.
fn inputs(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| extension == "json")
            && !file.is_dir()
    });
    ensure!(!files.is_empty(), "the folder has no *.json");
    files.sort();
    Ok(files)
}

fn count(file: &Path, buckets: &[u64]) -> Result<Vec<TokenCount>> {
    let source: Box<dyn Read> = if file == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(file)?)
    };
    let jobs = alphafold3::read_jobs(BufReader::new(source))?;
    let row = |job: FoldJob| {
        let tokens =
            alphafold3::count_tokens(&job, |path| read_unpacked(&file.with_file_name(path)))?;
        Ok(TokenCount {
            file: file.display().to_string(),
            name: job.name,
            tokens,
            bucket: alphafold3::bucket(tokens, buckets),
        })
    };
    jobs.into_iter().map(row).collect()
}

fn read_unpacked(path: &Path) -> Result<String> {
    let packed = fs::read(path)?;
    let mut source = &packed[..];
    let mut bytes = Vec::new();
    match Compression::of(source) {
        Some(Compression::Gzip) => {
            _ = flate2::read::MultiGzDecoder::new(source).read_to_end(&mut bytes)?
        }
        Some(Compression::Xz) => lzma_rs::xz_decompress(&mut source, &mut bytes)?,
        Some(Compression::Zstd) => _ = StreamingDecoder::new(source)?.read_to_end(&mut bytes)?,
        None => bytes = packed,
    }
    decode_unicode(&bytes)
}

fn table(rows: &[TokenCount]) -> String {
    let cells = |row: &TokenCount| {
        [
            one_line(&row.file, 200),
            one_line(&row.name, 80),
            row.tokens.to_string(),
            row.bucket.to_string(),
        ]
    };
    super::table::table(["FILE", "JOB", "TOKENS", "BUCKET"], rows.iter().map(cells))
}
