//! `inspect --html`, in a real browser.

use super::sizes::library;
use crate::support::{Project, assert_mentions};

/// What the script has made, without the script and its data.
fn shown(project: &Project, view: &str) -> String {
    project.sh(&format!(
            "HOME=$PWD chromium --headless --no-sandbox --disable-gpu --disable-background-networking --window-size=1400,900 \
               --dump-dom \"file://$PWD/page.html#{view}\" | sed '/<script/,/<\\/script>$/d' | grep -v '^  '"
        ))
}

#[test]
fn the_page_draws_zooms_and_searches_and_names_stay_text() {
    let project = Project::new();
    library(&project, "");
    project.sh("mkdir -p 'lib/<'; cp k.so lib/; cp k.so 'lib/</script><img src=x onerror=document.write(1)>.so'
                $FATLINK inspect lib --html page.html");
    assert_mentions(&project.fails("$FATLINK inspect --html k.so lib"), &["k.so: --html would overwrite"]);
    let whole = shown(&project, "");
    assert_mentions(
        &whole,
        &["&lt;/script&gt;&lt;img src=x", "gfx90a hsaco</div>", "16 kernels<", "<td>amd-cdna2</td><td>native</td>"],
    );
    assert!(!whole.contains("<img"), "{whole}");
    let found = shown(&project, "in=1&search=FILL%3C40");
    assert_mentions(&found, &["<button>k.so</button>", "2 kernels match", "fill&lt;40, float&gt;(float*)</div>"]);
    assert!(!found.contains("fill&lt;20"), "{found}");
}

#[test]
fn a_wheel_shows_its_download_size_its_gpus_and_its_other_files() {
    let project = Project::new();
    library(&project, "");
    project.write("big.c", "char table[2 << 20] = {1};");
    project.sh("gcc -g -shared big.c -o big.so");
    project.wheel("demo-1.0-py3-none-any.whl", "k.so big.so");
    let sizes = project.sh("$FATLINK inspect *.whl --by file,family --html page.html");
    assert_mentions(&sizes, &["demo/big.so", "[host debug data]", "[files with no device code]", "demo/__init__.py"]);
    let page = shown(&project, "");
    assert_mentions(&page, &["KiB to download; serves gfx90a", "<th>Download</th>", "<td>demo/big.so</td>"]);
    assert!(page.find("<td>amd-cdna2</td>").unwrap() < page.find("<td>amd-cdna1</td>").unwrap());
}
