//! What the operating system can do to a running pool.

#![cfg(target_os = "linux")]

use std::time::Duration;

use ebbpool_pool::{ErrorKind, Pool};

/// Both are in one test, because no other thread may hold a lock during a fork.
#[test]
fn a_pool_outlives_a_fork_and_a_sandbox() {
    assert!(a_wait_times_out());
    assert!(in_a_child(|| a_wait_times_out() && in_a_child(a_wait_times_out)));
    assert!(in_a_child(credit_comes_back_without_membarrier));
}

fn a_wait_times_out() -> bool {
    let pool = Pool::builder(1000).deadline(Duration::from_millis(1)).build().unwrap();
    let mut hog = pool.task("hog").reservation("join");
    hog.grow(1000).unwrap();
    pool.task("late").reservation("sort").grow(1).unwrap_err().kind() == ErrorKind::Timeout
}

fn credit_comes_back_without_membarrier() -> bool {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    let pool = Pool::new(1 << 20).unwrap();
    let mut leased = pool.task("query").reservation("sort");
    (0..2).for_each(|_| leased.grow(10).unwrap());

    let (rules, refusal) = ([(libc::SYS_membarrier, vec![])].into(), SeccompAction::Errno(1));
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, machine).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();

    let before = pool.usage().execution;
    (0..2000).for_each(|_| leased.grow(10).unwrap());
    (before, pool.usage().execution) == (20, 20_020)
}

/// Whether `test` returns true in a forked child. A child that hangs is killed.
#[expect(unsafe_code, reason = "std cannot fork")]
fn in_a_child(test: fn() -> bool) -> bool {
    // SAFETY: the child uses only pools of its own and the allocator, and leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!std::panic::catch_unwind(test).unwrap_or(false)));
        }
        let mut status = -1;
        libc::waitpid(child, &raw mut status, 0) == child && status == 0
    }
}
