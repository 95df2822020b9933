//! Tests that enter as users do: through the real compilers and linkers, and then running the program.

mod builds;
mod cache;
mod hardening;
mod incremental;
mod inspect;
mod library;
mod link;
mod package;
mod platforms;
mod register;
mod released;
mod select;
mod simulated;
mod support;
