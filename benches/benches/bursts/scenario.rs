//! One thread keeps a cache full, while another takes 60% of the limit and frees it, over and over.
//!
//! Each row is a process of its own, whose peak is the kernel's figure as its parent reads it.

use std::io::{BufRead, BufReader, Read, stdin};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ebbpool::stats::ByteSize;
use ebbpool::{GIB, KIB, Lru, MIB, MemoryManager};

const ROW: &str = "EBBPOOL_BURST";
const BURSTS: usize = 5;
const BLOCK: u64 = 32 * KIB;
/// Smaller blocks are also read at random, so that they are not evicted in the order of their addresses.
const SMALL_BLOCKS: [u64; 3] = [16 * KIB, 4 * KIB, KIB];
const HELD_FOR: Duration = Duration::from_millis(200);
/// The time between bursts, for each GiB of the limit and once more.
const REST: Duration = Duration::from_secs(1);
/// A rate that no thread reaches, in MB/s.
const FLAT_OUT: u64 = 1_000_000;

pub(crate) fn main() {
    if let Ok(row) = env::var(ROW) {
        let row: Vec<u64> = row.split(' ').map(|number| number.parse().unwrap()).collect();
        return child(row.try_into().unwrap());
    }
    println!("| Limit | Blocks of | Pieces of | MB/s | Peak RSS | The cache regains |");
    println!("| --: | --: | --: | --: | --: | --: |");
    for limit in [128 * MIB, 256 * MIB, GIB] {
        for (piece, rate) in
            [(KIB, 500), (MIB, 500), (KIB, FLAT_OUT), (MIB, FLAT_OUT), (limit / 10 * 6, FLAT_OUT)]
        {
            parent([limit, BLOCK, piece, rate]);
        }
    }
    SMALL_BLOCKS.into_iter().for_each(|block| parent([256 * MIB, block, MIB, 500]));
}

fn parent([limit, block, piece, rate]: [u64; 4]) {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .env(ROW, format!("{limit} {block} {piece} {rate}"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let report = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let status =
        fs::read_to_string(format!("/proc/{}/status", child.id())).expect("this needs Linux");
    assert!(child.wait().unwrap().success());

    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() * KIB;
    let (rate, regained) = report.split_once(' ').unwrap();
    let [peak, regained] =
        [peak, regained.parse().unwrap()].map(|it| 100.0 * it as f64 / limit as f64);
    let [limit, block, piece] = [limit, block, piece].map(ByteSize);
    println!("| {limit} | {block} | {piece} | {rate} | {peak:.1}% | {regained:.1}% |");
}

/// Prints the highest rate that a burst reached, and the least that the cache had after a rest.
fn child([limit, block, piece, rate]: [u64; 4]) {
    let manager = MemoryManager::builder().process_limit(limit).build().unwrap();
    let cache = manager.cache(Lru::default());
    thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        for key in 0_u64.. {
            _ = cache.insert(key, vec![1_u8; block as usize]);
            for _ in (0..2).filter(|_| block < BLOCK) {
                drop(cache.get(&key.saturating_sub(random.u64(..limit / block))));
            }
            if key % (MIB / block) == 0 {
                thread::sleep(Duration::from_micros(500));
            }
        }
    });
    let rest = || thread::sleep(REST.mul_f64(1.0 + limit as f64 / GIB as f64));
    rest();

    let (mut fastest, mut regained) = (0.0_f64, u64::MAX);
    for _ in 0..BURSTS {
        let (start, mut pieces) = (Instant::now(), Vec::new());
        for count in 1..=limit / 10 * 6 / piece {
            pieces.push(vec![1_u8; piece as usize]);
            let due = Duration::from_micros(count * piece / rate);
            thread::sleep(due.saturating_sub(start.elapsed()));
        }
        fastest = fastest.max((pieces.len() as u64 * piece) as f64 / start.elapsed().as_secs_f64());
        thread::sleep(HELD_FOR);
        drop(pieces);
        rest();
        regained = regained.min(manager.usage().storage);
    }
    println!("{:.0} {regained}", fastest / 1e6);
    // The parent reads the peak, and then closes this.
    _ = stdin().read(&mut [0]);
}
