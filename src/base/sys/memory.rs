//! Finds out how much memory this process and its children can still use. The scheduler of device links asks, so that
//! it starts no more of them at once than fit.

/// Returns the least of what the machine has free, what the control groups leave and what `ulimit -m` allows, in bytes.
/// Returns `None` if the system does not say.
#[cfg(target_os = "linux")]
pub(crate) fn available() -> Option<u64> {
    let machine = linux::field("/proc/meminfo".as_ref(), "MemAvailable:").map(|kibibytes| kibibytes << 10);
    [machine, linux::left_in_control_groups(), linux::resident_limit()].into_iter().flatten().min()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn available() -> Option<u64> {
    None
}

#[cfg(target_os = "linux")]
mod linux {
    use std::{fs, path::Path};

    /// Returns the number after `name` on the first line of `file` that starts with `name`.
    pub(super) fn field(file: &Path, name: &str) -> Option<u64> {
        let text = fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    }

    /// Returns the limit of `ulimit -m`. The kernel does not enforce it, but batch systems state a job's allowance with
    /// it.
    pub(super) fn resident_limit() -> Option<u64> {
        field("/proc/self/limits".as_ref(), "Max resident set")
    }

    pub(super) fn left_in_control_groups() -> Option<u64> {
        let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
        groups.lines().filter_map(left_in_hierarchy).min()
    }

    /// Returns the least memory that is left in a control group or its ancestors. `line` is a line of
    /// `/proc/self/cgroup`, whose list of controllers is empty for cgroup v2. Inactive file pages count as free.
    fn left_in_hierarchy(line: &str) -> Option<u64> {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, limit, used, reclaimable) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "),
            "memory" => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ")
            }
            _ => return None,
        };
        let left_in = |group: &Path| {
            let read = |file, name| field(&Path::new(root).join(group).join(file), name);
            let limit = read(limit, "")?;
            let used = read(used, "")?;
            let reclaimable = read("memory.stat", reclaimable).unwrap_or(0);
            Some(limit.saturating_sub(used.saturating_sub(reclaimable)))
        };
        Path::new(group).ancestors().filter_map(left_in).min()
    }
}
