//! The rules, checked on figures worked out by hand.

use ebbpool_policy::{Claim, Elastic, Layout, Load, Offer, Policy, Static, Terms, Unified};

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

const OFFER: Offer =
    Offer { below_cap: 400, below_floor: 150, below_limit: 600, free: 100, unprotected: 300 };

#[test]
fn eviction_covers_the_gap_within_the_terms() {
    assert_eq!([100, 101, 400, u64::MAX].map(|bytes| OFFER.eviction(bytes)), [0, 1, 300, 300]);
    assert_eq!(Offer { below_limit: 150, ..OFFER }.eviction(400), 50);
    assert_eq!(Offer { free: -50, ..OFFER }.eviction(100), 150);
}

#[test]
fn acquire_waits_only_below_the_floor() {
    assert_eq!(OFFER.partial_grant(100), Some(100));
    assert_eq!(OFFER.partial_grant(101), None);
    assert_eq!(Offer { free: 150, ..OFFER }.partial_grant(999), Some(150));
    assert_eq!(Offer { free: 500, ..OFFER }.partial_grant(999), Some(400));
    assert_eq!(Offer { free: -1, below_floor: 0, ..OFFER }.partial_grant(1), Some(0));
    assert!(OFFER.covers(100) && !OFFER.covers(101));
}

#[test]
fn the_shortfall_is_what_eviction_cannot_supply() {
    assert_eq!(OFFER.shortfall(400, u64::MAX), 0);
    assert_eq!(OFFER.shortfall(401, u64::MAX), 1);
    assert_eq!(OFFER.shortfall(400, 120), 180);
    assert_eq!(Offer { below_limit: -10, ..OFFER }.shortfall(50, u64::MAX), 60);
}

#[test]
fn the_cap_divides_a_request_into_what_fits_and_the_excess() {
    let parts = |offer: Offer, bytes| (offer.within_cap(bytes), offer.excess(bytes));
    assert_eq!(parts(OFFER, 300), (300, 0));
    assert_eq!(parts(OFFER, 450), (400, 50));
    assert_eq!(parts(Offer { below_cap: -20, ..OFFER }, 50), (0, 70));
}
