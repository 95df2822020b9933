//! Splits a list of GPUs into its items, before any name is looked up. The list may be typed by a person
//! (`sm_80,gfx90a`), or be the output of a tool such as `nvidia-smi` or `rocminfo`. `selector.rs` turns the items into
//! targets.

/// The columns of `nvidia-smi --query-gpu` that name a GPU, the most exact first.
const NAMING_COLUMNS: [&str; 3] = ["compute_cap", "name", "gpu_name"];
/// The fields of `rocminfo` that name a GPU.
const NAMING_FIELDS: [&str; 2] = ["name:", "marketing name:"];
/// `rocm_agent_enumerator` lists the CPU under this name.
const CPU_AGENT: &str = "gfx000";

/// Returns the items between commas, semicolons and line ends. Of `nvidia-smi`'s CSV, only the column that names the
/// GPU is taken. An item may still hold several names with blanks between them.
pub(super) fn items(text: &str) -> Vec<&str> {
    let text = text.trim_start_matches('\u{feff}');
    let mut lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).peekable();
    let header = lines.next_if(|line| naming_column(line).is_some());
    let mut items = Vec::new();
    for line in lines.filter(|line| Some(*line) != header) {
        let is_row_of = |header: &&str| header.split(',').count() == line.split(',').count();
        match header.filter(is_row_of).and_then(naming_column) {
            Some(column) => items.extend(line.split(',').nth(column)),
            None => items.extend(line.split([',', ';']).flat_map(without_uuids)),
        }
    }
    items.into_iter().filter_map(name_in).collect()
}

/// Returns the GPU names in what `nvidia-smi -L` prints, whose lines may have been joined by blanks. Any other text is
/// returned as it is.
fn without_uuids(mut text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    while let Some((described, rest)) = text.split_once("(UUID:") {
        names.push(name_in_description(described).unwrap_or(described));
        text = rest.split_once(')').map_or(rest, |(_, after_uuid)| after_uuid);
    }
    names.push(text);
    names
}

/// Returns the name in one description of `nvidia-smi -L`. A GPU is described as `GPU 0: NAME`, and each of its MIG
/// slices as `MIG 1g.6gb Device 0:`, with no name. `pdsh` and `srun --label` put their own label and a colon first.
fn name_in_description(described: &str) -> Option<&str> {
    let mut fields = described.rsplit(':');
    let name = fields.next()?;
    let device = fields.next()?.trim();
    (device.starts_with("GPU ") || device.starts_with("MIG ")).then_some(name)
}

/// Returns the index of the column that names the GPUs, if this line is the header of `nvidia-smi`'s CSV.
fn naming_column(header: &str) -> Option<usize> {
    let index_of = |name: &&str| header.split(',').position(|column| column.trim().eq_ignore_ascii_case(name));
    NAMING_COLUMNS.iter().find_map(index_of)
}

/// Returns the item without its quotes and without what the tools print around a name, or `None` if it names no GPU.
fn name_in(item: &str) -> Option<&str> {
    let item = item.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''));
    let after_field = |field: &&str| {
        let (start, rest) = item.split_at_checked(field.len())?;
        start.eq_ignore_ascii_case(field).then(|| rest.trim())
    };
    match NAMING_FIELDS.iter().find_map(after_field) {
        // Beside a GPU's own ID, `rocminfo` lists the generic processor whose code it also runs.
        Some(name) if name.contains("-generic") => None,
        name => Some(name.unwrap_or(item)).filter(|name| !name.is_empty() && *name != CPU_AGENT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_separator_gives_the_same_items() {
        for text in ["a100,h100", "a100; h100;", "\u{feff}a100\r\n\r\nh100\r\n", "\"a100\", 'h100'"] {
            assert_eq!(items(text), ["a100", "h100"], "{text:?}");
        }
    }

    #[test]
    fn the_output_of_the_vendors_tools_is_a_list() {
        let listed = "GPU 0: NVIDIA A30 (UUID: GPU-5c89)\n  MIG 1g.6gb     Device  0: (UUID: MIG-c6d4)\nGPU 1: Tesla T4 (UUID: GPU-7e)";
        assert_eq!(items(listed), ["NVIDIA A30", "Tesla T4"]);
        assert_eq!(items(&listed.replace('\n', " ")), ["NVIDIA A30", "Tesla T4"]);
        assert_eq!(items("node1: GPU 0: NVIDIA A30 (UUID: GPU-5c89) l4"), ["NVIDIA A30", "l4"]);
        assert_eq!(items("name\nA100, H100\nname\nL4"), ["A100", "H100", "L4"]);
        assert_eq!(items("Name: gfx942\nName: amdgcn-amd-amdhsa--gfx9-4-generic:xnack-"), ["gfx942"]);
        assert_eq!(items("index, name, memory.total [MiB]\n0, NVIDIA L4, 23034 MiB\n"), ["NVIDIA L4"]);
        assert_eq!(items("name, compute_cap\nA card of the future, 9.0\n"), ["9.0"]);
        assert_eq!(
            items("gfx000\n  Name:    gfx942\n  Marketing Name:  AMD Instinct MI210"),
            ["gfx942", "AMD Instinct MI210"]
        );
    }
}
