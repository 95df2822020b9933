//! Works out what the host linker will load, and what it did load. The host linker is the ordinary one that links the
//! program's CPU code.
//!
//! Device code must come from exactly the objects that the host link has, and fatlink must know them before that link
//! runs. So it forecasts them in three steps, and has the real link confirm the forecast:
//!
//! | Module | From | To |
//! |---|---|---|
//! | [`line`] | the arguments of a line, in any linker's syntax, or a script | directives; it opens no file |
//! | [`inputs`] | directives | the files, found as the linker finds them, as the steps of a link |
//! | [`model`] | steps and their symbols | the objects and members that this linker loads, in its order |
//! | [`report`] | what the linker prints when it is asked to trace its inputs | the files that it has loaded |
//!
//! Callers make a `LinkLine`, give it to `inputs::open`, and call `Inputs::select`, which runs the model. A link whose
//! inputs show no device code never gets that far. `HostSelection::corrected` then compares the selection with the
//! report. `inputs/agreement` tests each model, and the reading of each report, against the real linker.
//!
//! A *line* is the linker's command line. A *directive* is one thing that it asks for, in a form that is the same for
//! every linker. A *step* is an input or option as symbol resolution meets it, a *model* is a simulation of one linker,
//! and the *selection* is the list of loaded objects.

pub(crate) mod inputs;
pub(crate) mod line;
mod linker;
pub(crate) mod model;
pub(crate) mod report;

pub(crate) use self::linker::LinkerProgram;
