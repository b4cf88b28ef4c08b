//! Memory that a spill reserves in order to do its work.

use ebbpool_pool::ErrorKind::Exhausted;

use crate::support::{kind, operator, pool, pool_with, unified};

const MIB: u64 = 1 << 20;

#[test]
fn it_may_use_earmarks_and_pass_the_cap_but_never_waits() {
    let pool = pool_with(100 * MIB, unified(0.0));
    let _sort = operator(&pool.task("query"), "sort", 90 * MIB, |memory, _| {
        let mut scratch = memory.task().reservation("scratch");
        assert_eq!(kind(scratch.grow(11 * MIB)), Exhausted);
        assert_eq!(scratch.acquire(6 * MIB)?, 6 * MIB);
        memory.grow(4 * MIB)?;
        memory.free();
        Ok(())
    });
    pool.holder("other", 0).grow(40 * MIB).unwrap();
}

#[test]
fn a_modest_amount_is_there_in_a_full_pool_at_the_limit_of_the_task_and_shows_as_debt() {
    let pool = pool_with(8 * MIB, unified(0.0));
    let (task, inside) = (pool.task_builder("query").limit(8 * MIB).build(), pool.0.clone());
    let mut sort = operator(&task, "sort", 8 * MIB, move |memory, _| {
        for _ in 0..3 {
            memory.grow(MIB / 2)?;
            assert_eq!(memory.acquire(MIB / 2)?, MIB / 2);
            assert!(memory.try_grow(1).is_err());
            assert_eq!(inside.usage().debt, MIB);
            memory.shrink(MIB);
        }
        memory.free();
        Ok(())
    });
    assert_eq!((sort.grow(1).unwrap().spills, pool.usage().debt), (1, 0));
}

#[test]
fn it_is_there_for_a_spill_that_pays_debt() {
    let pool = pool();
    let mut sort = operator(&pool.task("query"), "sort", 1000, |memory, _| {
        let mut buffer = memory.task().reservation("buffer");
        buffer.grow(100)?;
        memory.free();
        Ok(())
    });
    pool.resize(400).unwrap();
    assert_eq!((sort.lock().unwrap().spills, pool.held()), (1, (0, 0)));
}
