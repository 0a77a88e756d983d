//! libFuzzer's entry point.

#![no_main]

use std::sync::LazyLock;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| migfit::fuzz::check(&PARSER, bytes));
