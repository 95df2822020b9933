//! The folders of `src/` keep to the order in `docs/contributing/architecture.md`.

use crate::support::{Project, repo};

#[test]
fn a_folder_imports_only_from_those_before_it() {
    let page = std::fs::read_to_string(repo("docs/contributing/architecture.md")).unwrap();
    let rows =
        page.split("## Folders").nth(1).unwrap().lines().filter_map(|row| row.strip_prefix("| `")?.split_once("/` |"));
    let order: Vec<&str> = rows.map(|(folder, _)| folder).collect();
    let sh = |script: &str| Project::new().sh(&format!("cd '{}'; {script}", repo("src").display()));
    let mut sorted = order.clone();
    sorted.sort_unstable();
    assert_eq!(sh("ls -d */ | tr -d / | xargs"), sorted.join(" "));

    for (rank, folder) in order.iter().enumerate() {
        for file in sh(&format!("find {folder} -name '*.rs'")).lines() {
            let source = std::fs::read_to_string(repo("src").join(file)).unwrap();
            let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for used in code.split("crate::").skip(1).flat_map(first_segments) {
                assert!(order[..=rank].contains(&used), "src/{file} imports from {used}");
            }
            // The generator of random links needs an object writer that is not the product's.
            let may_use_object = *folder == "format" || file.contains("/agreement/");
            let names_object = |(at, _)| !code[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_');
            assert!(may_use_object || !code.match_indices("object::").any(names_object), "src/{file} uses `object`");
        }
    }
}

/// `a` of `a::b; …`, or `a` and `c` of `{a::{b, x}, c}; …`.
fn first_segments(tree: &str) -> Vec<&str> {
    let word_at = |at: usize| tree[at..].trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    let (mut words, mut depth) = (Vec::new(), 0);
    for (at, c) in tree.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) if at == 0 => return vec![word_at(0)],
            (0, _) => break,
            (1, '{' | ',') => words.extend(Some(word_at(at + 1)).filter(|word| !word.is_empty())),
            _ => {}
        }
    }
    words
}
