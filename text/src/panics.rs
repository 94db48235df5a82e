//! For the libraries that panic on some damaged files, where lockstep gives an error of its own.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// `None` if `parse` panicked, of which nothing is printed.
pub(crate) fn caught<T>(parse: impl FnOnce() -> T) -> Option<T> {
    static QUIETENED: Once = Once::new();
    QUIETENED.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                report(panic);
            }
        }));
    });
    IS_EXPECTED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_EXPECTED.set(false);
    outcome.ok()
}
