//! Random calls on the public API, beside a plain sequential model of the documented rules.

mod edges;
mod model;
mod real;
mod step;

use std::cell::Cell;

use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use self::model::Model;
use self::real::Real;
use self::step::{Order, Rules, Setup, Step};

/// Runs `steps` on both sides, and returns how many grows came out of a lease.
fn compare(setup: Setup, steps: &[Step], show: fn(&Step, u64)) -> u64 {
    let (mut real, mut model) = (Real::new(setup), Model::new(setup));
    for step in steps {
        let bytes = model.bytes_for(step);
        show(step, bytes);
        let answer = real.call(step.call, step.at, bytes);
        assert_eq!(answer, model.call(step.call, step.at, bytes, real.take_events()));
        // The pool's own figures are read only by `Call::Usage`, because that closes the leases.
        assert_eq!(real.holdings(), model.holdings());
    }
    assert_eq!(real.usage(), model.usage());
    real.finish()
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for more runs, or others.
fn check(rules: Rules, order: Order) {
    let mut config =
        Config { failure_persistence: None, max_shrink_iters: 5000, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 128;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(rules as u64 * 3 + order as u64);
    }
    let (runs, leased) = (u64::from(config.cases), Cell::new(0));
    let outcome = TestRunner::new(config).run(&step::script(rules, order), |(setup, steps)| {
        leased.set(leased.get() + compare(setup, &steps, |_, _| {}));
        Ok(())
    });
    if let Err(TestError::Fail(_, (setup, steps))) = &outcome {
        println!("The shortest script found, from {setup:?}:");
        compare(*setup, steps, |step, bytes| println!("{:?} {:?} {bytes} B", step.call, step.at));
    }
    outcome.unwrap();
    assert!(leased.get() > runs, "only {leased:?} grows in {runs} runs came out of a lease");
}

macro_rules! every_evictor {
    ($policy:ident, $rules:expr) => {
        mod $policy {
            use super::*;

            #[test]
            fn with_lru_matches_the_model() {
                check($rules, Order::Lru);
            }

            #[test]
            fn with_clock_matches_the_model() {
                check($rules, Order::Clock);
            }

            #[test]
            fn with_lirs_matches_the_model() {
                check($rules, Order::Lirs);
            }
        }
    };
}

every_evictor!(unified, Rules::Unified);
every_evictor!(elastic, Rules::Elastic);
every_evictor!(static_split, Rules::Static);
