//! Shared by the tests of the commands.

use std::process::Output;

/// Standard output on success, or else standard error.
pub fn outcome(output: Output) -> Result<String, String> {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}
