//! The rules, checked on figures worked out by hand.

use ebbpool_policy::{Claim, Elastic, Layout, Load, Policy, Static, Terms, Unified};

const MIB: u64 = 1 << 20;

fn terms(policy: impl Policy, budget: u64, storage: u64, tasks: u64, claim: Claim) -> Terms {
    let load = Load { layout: policy.layout(budget), execution: 0, storage, weight: tasks };
    policy.terms(&load, &claim)
}

fn spillable(reserved: u64, bytes: u64) -> Claim {
    let mut claim = Claim::new(bytes);
    (claim.spillable, claim.reserved) = (true, reserved);
    claim
}

fn last_resort(mut claim: Claim) -> Claim {
    claim.last_resort = true;
    claim
}

#[test]
fn fractions_are_truncated_products_of_doubles() {
    assert_eq!(Unified::new(0.57).unwrap().layout(100), Layout::shared(100, 56));
    assert_eq!(Elastic::new(0.29).unwrap().layout(100), Layout::shared(100, 28));
}

#[test]
fn a_fraction_out_of_range_is_named() {
    for bad in [-0.1, 1.0, f64::NAN, f64::INFINITY] {
        assert!(Unified::new(bad).unwrap_err().to_string().contains("storage fraction"));
        assert!(Elastic::new(bad).is_err());
        assert!(
            Elastic::default().with_headroom(bad).unwrap_err().to_string().contains("headroom")
        );
    }
    assert_eq!(format!("{:?}", Unified::new(0.0).unwrap()), "Unified { storage_fraction: 0.0 }");
}

#[test]
fn the_cap_counts_evictable_storage_and_the_floor_does_not() {
    let expected = Terms { cap: 250, floor: 50, share: 250, execution_limit: 1000, protected: 500 };
    assert_eq!(terms(Unified::default(), 1000, 800, 2, Claim::new(1)), expected);
}

#[test]
fn shares_follow_weights_without_overflow() {
    let mut claim = Claim::new(1);
    claim.weight = 3;
    assert_eq!(terms(Unified::default(), 1000, 0, 4, claim).cap, 750);
    assert_eq!(terms(Unified::default(), 1 << 63, 0, 4, claim).cap, 3 << 61);
    assert_eq!(terms(Unified::default(), 1000, 0, 0, claim).cap, 1000);
}

#[test]
fn static_regions_scale_with_the_budget_and_ignore_each_other() {
    let policy = Static::new(300, 700, 140);
    assert_eq!(policy.layout(1000), Layout::split(300, 700, 140));
    assert_eq!(policy.layout(101), Layout::split(31, 70, 14));
    assert_eq!(policy.layout(101).budget(), 101);
    assert_eq!(Static::new(0, 0, 0).layout(9), Layout::split(9, 0, 0));
    assert_eq!(Static::default().layout(700), Layout::split(160, 540, 108));
    let terms = terms(policy, 1000, 700, 2, Claim::new(1));
    assert_eq!((terms.floor, terms.cap), (75, 150));
}

#[test]
fn elastic_caps_nobody_but_keeps_a_share() {
    let expected =
        Terms { cap: 1000, floor: 125, share: 187, execution_limit: 1000, protected: 500 };
    assert_eq!(terms(Elastic::default(), 1000, 0, 4, Claim::new(900)), expected);
    assert_eq!(terms(Elastic::default(), 1000, 600, 4, Claim::new(900)).share, 125);
}

#[test]
fn elastic_keeps_headroom_from_reservations_worth_spilling() {
    let limit = |budget, claim| terms(Elastic::default(), budget, 0, 1, claim).execution_limit;
    assert_eq!(limit(256 * MIB, spillable(3 * MIB, MIB)), 192 * MIB);
    assert_eq!(limit(256 * MIB, spillable(3 * MIB, MIB - 1)), 256 * MIB);
    assert_eq!(limit(256 * MIB, spillable(0, 200 * MIB)), 256 * MIB);
    assert_eq!(limit(1600, spillable(99, 1)), 1200);
    assert_eq!(limit(1600, spillable(98, 1)), 1600);
    let mut reclaimable = spillable(99, 1);
    reclaimable.reclaimable = true;
    assert_eq!(limit(1600, reclaimable), 1500);
    let tight = Elastic::default().with_headroom(0.1).unwrap();
    assert_eq!(terms(tight, 1000, 0, 1, spillable(500, 1)).execution_limit, 900);
}

#[test]
fn elastic_gives_up_the_protected_region_only_when_nothing_can_spill() {
    let protected = |claim| terms(Elastic::default(), 1000, 500, 1, claim).protected;
    assert_eq!(protected(Claim::new(600)), 500);
    assert_eq!(protected(last_resort(Claim::new(600))), 0);
    assert_eq!(protected(last_resort(spillable(500, 100))), 500);
}
