//! Fixtures that many tests need, and that are compiled once in each run.
//!
//! The files are kept in memory, so none outlives a change to a source or a tool. Whichever test asks first builds them.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    sync::{Arc, Mutex, OnceLock},
};

use super::Project;

/// The script that builds a fixture, and the name and text of each of its sources.
type Recipe = (String, Vec<(String, String)>);

struct File {
    name: String,
    bytes: Vec<u8>,
    permissions: Permissions,
}

type Fixture = Arc<OnceLock<Vec<File>>>;

static FIXTURES: Mutex<BTreeMap<Recipe, Fixture>> = Mutex::new(BTreeMap::new());

impl Project {
    /// Adds the sources to the project, with the files that `script` makes from them. All must be plain files.
    ///
    /// The script runs in a folder of its own, which holds only the sources, and `$FATLINK` and `$SHIMS` are unset there.
    /// Compilers derive IDs from a source's path, so a test that compares an object with a later compile of the same file
    /// must compile both itself.
    pub fn compile_once(&self, sources: &[(&str, &str)], script: &str) {
        let owned_sources = sources.iter().map(|&(name, text)| (name.to_owned(), text.to_owned()));
        let recipe = (script.to_owned(), owned_sources.collect());
        let fixture = FIXTURES.lock().unwrap().entry(recipe).or_default().clone();
        for file in fixture.get_or_init(|| build(sources, script)) {
            self.write(&file.name, &file.bytes);
            fs::set_permissions(self.path(&file.name), file.permissions.clone()).unwrap();
        }
    }
}

fn build(sources: &[(&str, &str)], script: &str) -> Vec<File> {
    let project = Project::new();
    for (name, text) in sources {
        project.write(name, text);
    }
    project.sh(&format!("unset FATLINK SHIMS\n{script}"));
    let names = project.sh("find . -type f -not -path './tmp/*'");
    let read = |name: &str| File {
        name: name.to_owned(),
        bytes: project.read(name),
        permissions: fs::metadata(project.path(name)).unwrap().permissions(),
    };
    names.lines().map(read).collect()
}

#[test]
fn only_the_same_script_and_sources_share_a_fixture() {
    // The output names the folder in which the script ran.
    let output = |text: &str, script: &str| {
        let project = Project::new();
        project.compile_once(&[("source", text)], script);
        assert_eq!(project.sh("cat source"), text);
        project.sh("cat output")
    };
    let first = output("one", "pwd >output");
    assert_eq!(output("one", "pwd >output"), first);
    assert_ne!(output("two", "pwd >output"), first);
    assert_ne!(output("one", "pwd -P >output"), first);
    assert_eq!(output("one", "echo ${FATLINK-}${SHIMS-} >output"), "");
}
