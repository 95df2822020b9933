//! Compares the machine code of two linked files, function by function.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;

use crate::support::Project;

/// The instructions of each function, by its name in the source. A name may have several functions, or several copies.
type Functions = BTreeMap<String, Vec<Vec<String>>>;

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?-u){text}")).unwrap()
}

/// The line that starts a function, as llvm-objdump and nvdisasm print it.
static LABEL: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:<|\.text\.)(?:__fatlink_[0-9a-f]{16}_)?([.\w]\w*)[ -~]*:$"));
/// What depends on where code and data lie, and the comments.
static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let nvidia = r"`\([ -~]*\)|32@(lo|hi)\([ -~]*\)|c\[0x[34]\]\[[\w$.+]*\]|/\*[ 0-9a-fx]*\*/";
    let cpu = r"-?0x[0-9a-f]+\(%rip\)|0x[0-9a-f]+ <[ -~]*| +# [ -~]*";
    pattern(&format!("{nvidia}|{cpu}|//[ -~]*"))
});

/// How the zeros between two objects' code read on gfx942.
const ZERO_WORD: &str = "v_cndmask_b32_e32 v0, s0, v0, vcc";

fn functions(project: &Project, file: &str) -> Functions {
    let listing = project.sh(&format!(
        "$FATLINK extract {file} -o {file}.img
         if [[ $($LLVM/llvm-readelf -h {file}.img) = *NVIDIA* ]]; then $CUDA/bin/nvdisasm -c {file}.img
         else $LLVM/llvm-objdump -d --no-leading-addr --no-show-raw-insn {file}.img; fi"
    ));
    let mut all: Vec<(String, Vec<String>)> = Vec::new();
    // On an AMD GPU, two additions make an address of the program counter.
    let mut additions = 0;
    for line in listing.lines() {
        if let Some(label) = LABEL.captures(line) {
            // For NVIDIA, LLVM tells static namesakes apart with a number.
            let is_static = label[1].starts_with("_ZL");
            let name = label[1].trim_end_matches(|c: char| c == '_' || (is_static && c.is_ascii_digit()));
            // A specialised copy's suffix loses its dot when another part refers to the copy.
            all.push((name.trim_end_matches("_specialized").to_owned(), Vec::new()));
            continue;
        }
        let mut instruction = ADDRESS.replace_all(line, "").trim().to_owned();
        if instruction.starts_with("s_getpc") {
            additions = 2;
        } else if instruction.starts_with("s_add") && additions > 0 {
            additions -= 1;
            instruction.truncate(instruction.rfind(',').unwrap());
        }
        let is_padding =
            ["s_code_end", "v_illegal", "int3", "nop", "."].iter().any(|start| instruction.starts_with(start));
        if let Some((_, code)) = all.last_mut().filter(|_| line.starts_with([' ', '\t']) && !is_padding) {
            code.push(instruction);
        }
    }
    let mut functions = Functions::new();
    for (name, mut code) in all {
        while code.pop_if(|last| last.starts_with("s_nop") || last.is_empty() || last == ZERO_WORD).is_some() {}
        functions.entry(name).or_default().push(code);
    }
    functions
}

/// The number of functions in `parts`, and the names of those whose code `whole` does not have.
pub fn differences(project: &Project, parts: &str, whole: &str) -> (usize, Vec<String>) {
    without_match(project, parts, whole, |code, known| code == known)
}

/// The number of functions in `parts`, and the names of those that have over 2% more instructions than in `whole`.
pub fn longer_functions(project: &Project, parts: &str, whole: &str) -> (usize, Vec<String>) {
    without_match(project, parts, whole, |code, known| 100 * code.len() <= 102 * known.len())
}

fn without_match(
    project: &Project,
    parts: &str,
    whole: &str,
    matches: fn(&[String], &[String]) -> bool,
) -> (usize, Vec<String>) {
    let whole = functions(project, whole);
    let parts = functions(project, parts);
    let is_known = |name: &String, code| whole.get(name).into_iter().flatten().any(|known| matches(code, known));
    let different = parts.iter().filter(|(name, copies)| !copies.iter().all(|code| is_known(name, code)));
    (parts.len(), different.map(|(name, _)| name.clone()).collect())
}
