//! The options of Apple's ld and ld64.lld. Each has one dash and a fixed number of arguments after it; only `-l`, `-L`,
//! `-F` and the variants of `-l` are joined to their value.
//!
//! `LinkLine::new` calls `read` for each option. The result is a `Directive`, which says what the option asks for in a
//! form that is the same for every linker. fatlink needs these to predict which objects the linker loads.

use std::ffi::OsString;

use bstr::ByteSlice;

use super::{Assignment, Directive, is_listed, path, text};
use crate::base::sys::files::os_string;

/// The options that are followed by one value.
const ONE_VALUE: &str = "
    -F -L -U -Y -add_ast_path -alias_list -allowable_client -arch -bitcode_symbol_map -bundle_loader -cache_path_lto
    -client_name -commons -compatibility_version -current_version -delay_framework -delay_library -dependency_info
    -dirty_data_list -dot -dtrace -dyld_env -dylib_compatibility_version -dylib_current_version -dylib_file
    -dylib_install_name -dylinker_install_name -e -executable_path -exported_symbol -exported_symbols_list
    -exported_symbols_order -filelist -final_output -force_load -force_symbols_not_weak_list -force_symbols_weak_list
    -framework -headerpad -image_base -init -install_name -interposable_list -ios_simulator_version_min
    -ios_version_min -iphoneos_version_min -l -lazy_framework -lazy_library -load_hidden -lto_library -macos_version_min
    -macosx_version_min -map -max_default_common_align -max_relative_cache_size_lto -mcpu -mllvm -multiply_defined
    -multiply_defined_unused -needed_framework -needed_library -non_global_symbols_no_strip_list
    -non_global_symbols_strip_list -o -objc_abi_version -object_path_lto -order_file -oso_prefix -pagezero_size
    -prune_after_lto -prune_interval_lto -read_only_relocs -reexport_framework -reexport_library
    -reexported_symbols_list -rpath -sdk_version -seg1addr -seg_addr_table -segalign -segment_order
    -segs_read_only_addr -segs_read_write_addr -source_version -stack_addr -stack_size -sub_library -sub_umbrella
    -syslibroot -tvos_version_min -u -umbrella -unaligned_pointers -undefined -unexported_symbol
    -unexported_symbols_list -upward_framework -upward_library -watchos_version_min -weak_framework -weak_library
    -weak_reference_mismatches -why_live --reproduce";
const TWO_VALUES: &str = "
    -add_empty_section -alias -move_to_ro_segment -move_to_rw_segment -rename_segment -section_order
    -sectobjectsymbols -seg_page_size -segaddr";
const THREE_VALUES: &str = "-platform_version -sectalign -sectcreate -sectorder -segcreate -segprot";

/// The spellings of `-l` that can stand before a library's name.
const LIBRARY_PREFIXES: [&str; 8] =
    ["-l", "-weak-l", "-needed-l", "-reexport-l", "-upward-l", "-hidden-l", "-lazy-l", "-delay-l"];

/// Whether the argument is an option that only a Mach-O linker has.
pub(super) fn is_distinctive_option(arg: &[u8]) -> bool {
    matches!(arg, b"-arch" | b"-platform_version" | b"-macosx_version_min" | b"-syslibroot" | b"-lto_library")
}

/// Returns how many of the arguments after this option are its values.
pub(super) fn value_count(arg: &[u8]) -> usize {
    match arg {
        b"-rename_section" => 4,
        [b'-', ..] => {
            [ONE_VALUE, TWO_VALUES, THREE_VALUES].iter().position(|table| is_listed(table, arg)).map_or(0, |at| at + 1)
        }
        _ => 0,
    }
}

/// Reads the option or file that `args` start with. Returns how many arguments it takes, and the directives that it
/// gives.
pub(super) fn read(args: &[OsString]) -> (usize, Vec<Directive>) {
    let count = 1 + value_count(args[0].as_encoded_bytes());
    let option: Vec<&[u8]> = args.iter().take(count).map(|arg| arg.as_encoded_bytes()).collect();
    (count, meaning(&option).into_iter().collect())
}

/// Returns the directive for an option with its values, or for a file. An option with no bearing on the inputs has
/// none.
fn meaning(argument: &[&[u8]]) -> Option<Directive> {
    use Directive::*;
    Some(match *argument {
        [b"-o", file] => Output(path(file)),
        [b"-arch", name] => Emulation(text(name)),
        [b"-syslibroot", dir] => Sysroot(path(dir)),
        [b"-l", name] => Library(os_string(name)),
        [b"-L", dir] => SearchDir(path(dir)),
        [[b'-', b'L', dir @ ..]] => SearchDir(path(dir)),
        [b"-F", dir] => FrameworkDir(path(dir)),
        [[b'-', b'F', dir @ ..]] => FrameworkDir(path(dir)),
        [b"-force_load", file] => WholeFile(path(file)),
        [b"-filelist", list] => {
            let (file, dir) = list.split_once_str(",").unwrap_or((list, b""));
            FileList(path(file), path(dir))
        }
        [b"-bundle_loader", file] => JustSymbols(path(file)),
        [b"-u" | b"-init", symbol] => Undefined(symbol.to_vec()),
        [b"-exported_symbol", symbol] if symbol.find_byteset("*?[").is_none() => Undefined(symbol.to_vec()),
        [b"-e", symbol] => Entry(symbol.to_vec()),
        [b"-alias", symbol, name] => {
            Assign(Assignment { name: name.to_vec(), uses: vec![symbol.to_vec()], provide: false })
        }
        // These options end in `_library`, but name no input.
        [b"-lto_library" | b"-sub_library", _] => return None,
        [option, name] if option.ends_with(b"framework") => Framework(os_string(name)),
        [option, file] if option.ends_with(b"_library") || option == b"-load_hidden" => File(path(file)),
        [b"-Z"] => NoDefaultDirs,
        [b"-search_dylibs_first"] => DylibsFirst,
        [b"-static"] => Static(true),
        [b"-all_load"] => AllLoad,
        [b"-ObjC"] => LoadObjectiveC,
        [b"--start-lib"] => StartLib,
        [b"--end-lib"] => EndLib,
        [b"-ignore_auto_link"] => DependentLibraries(false),
        [b"-r"] => Relocatable,
        [b"-dylib" | b"-bundle"] => Shared,
        [b"-fatal_warnings"] => FatalWarnings(true),
        [b"--version" | b"--help" | b"-help" | b"-version_details"] => PrintInfo,
        // These options choose an implementation of ld, and must not be read as `-lNAME`.
        [b"-ld_classic" | b"-ld_new" | b"-ld64"] => return None,
        [option @ [b'-', ..]] => {
            let name = LIBRARY_PREFIXES.iter().rev().find_map(|prefix| option.strip_prefix(prefix.as_bytes()))?;
            Library(os_string(name))
        }
        [file] => File(path(file)),
        _ => return None,
    })
}
