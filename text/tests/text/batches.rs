use std::ops::Range;

use lockstep_text::{Batch, Corpus, Cursor, Pair, Vocabulary};

use crate::support::{Folder, Random};

/// Pairs with these lengths, each at least 2. Pair i is made of the id i + 2.
fn corpus(lengths: &[(usize, usize)]) -> Corpus {
    let line = |index: usize, length: usize| format!("{} ", index + 2).repeat(length - 1) + "\n";
    let (sources, targets): (String, String) =
        lengths.iter().enumerate().map(|(index, &(source, target))| (line(index, source), line(index, target))).unzip();
    let folder = Folder::new();
    folder.encode(&folder.raw(sources, targets), &Vocabulary::ids(9999), 99, 99).unwrap().0
}

fn random_lengths(random: &mut Random) -> Vec<(usize, usize)> {
    (0..1 + random.below(60)).map(|_| (2 + random.below(11), 2 + random.below(11))).collect()
}

fn epoch(corpus: &Corpus, seed: u64, batch_size: usize, epoch: u64) -> Vec<Batch<'_>> {
    let first = corpus.batch(seed, batch_size, Cursor { epoch, position: 0 });
    let next = |batch: &Batch| (batch.next.epoch == epoch).then(|| corpus.batch(seed, batch_size, batch.next));
    std::iter::successors(Some(first), next).collect()
}

fn indices(batches: &[Batch]) -> Vec<Vec<u32>> {
    batches.iter().map(|batch| batch.pairs.iter().map(|pair| pair.source[0] - 2).collect()).collect()
}

fn tokens(pairs: &[Pair]) -> [usize; 2] {
    [pairs.iter().map(|pair| pair.source.len()).sum(), pairs.iter().map(|pair| pair.target.len()).sum()]
}

fn load(pairs: &[Pair]) -> usize {
    tokens(pairs).into_iter().max().unwrap()
}

/// Far from the count of tokens.
fn cost(pair: &Pair) -> u64 {
    (pair.source.len() + pair.target.len().pow(3)) as u64
}

#[test]
fn the_batches_are_frozen() {
    let corpus = corpus(&(0..14).map(|index| (2 + index % 5, 2 + index * 3 % 7)).collect::<Vec<_>>());
    let expected: [&[&[u32]]; 2] = [
        &[&[4, 0, 2], &[9, 10, 13, 1], &[12, 7, 3, 5], &[8, 11, 6]],
        &[&[13, 1, 8, 4], &[10, 9, 3, 5], &[11, 0, 7], &[2, 12, 6]],
    ];
    assert_eq!([0, 1].map(|number| indices(&epoch(&corpus, 1, 23, number))), expected);
}

#[test]
fn a_last_batch_of_one_pair_is_evened_out() {
    let corpus = corpus(&[(2, 2); 21]);
    assert_eq!(epoch(&corpus, 0, 20, 0).iter().map(Batch::target_tokens).collect::<Vec<_>>(), [20, 12, 10]);
}

#[test]
fn an_epoch_has_each_pair_once_in_batches_that_are_full_but_for_an_even_last_two() {
    let mut random = Random(5);
    for seed in 0..150 {
        let corpus = corpus(&random_lengths(&mut random));
        let batch_size = 12 + random.below(90);
        let batches = epoch(&corpus, seed, batch_size, seed % 3);

        let mut seen = indices(&batches).concat();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..corpus.len() as u32));
        assert_eq!(batches.last().unwrap().next, Cursor { epoch: seed % 3 + 1, position: 0 });
        assert!(batches.iter().all(|batch| load(&batch.pairs) <= batch_size));
        for three in batches.windows(3) {
            assert!(load(&[&three[0].pairs, &three[1].pairs[..1]].concat()) > batch_size);
        }
        if let [.., first, last] = &batches[..] {
            let both = [&first.pairs[..], &last.pairs].concat();
            let larger_load = |cut| load(&both[..cut]).max(load(&both[cut..]));
            assert!(load(&both) > batch_size);
            assert_eq!((1..both.len()).map(larger_load).min(), Some(larger_load(first.pairs.len())));
        }
    }
}

#[test]
fn the_order_depends_on_seed_and_epoch_and_can_be_sought() {
    let corpus = corpus(&[(3, 4); 50]);
    let order = |seed, batch_size, number| indices(&epoch(&corpus, seed, batch_size, number)).concat();
    assert_eq!(order(1, 20, 0), order(1, 33, 0));
    assert_ne!(order(1, 20, 0), order(2, 20, 0));
    assert_ne!(order(1, 20, 0), order(1, 20, 1));
    assert_ne!(order(0, 20, 1), order(1, 20, 0));
    let sought = corpus.batch(1, 20, Cursor { epoch: 1 << 40, position: 15 });
    assert_eq!(indices(&[sought]).concat(), order(1, 20, 1 << 40)[15..20]);
}

#[test]
fn micro_batches_cover_the_batch_in_shares_of_equal_cost_and_the_fewest_pieces() {
    let mut random = Random(6);
    for seed in 0..150 {
        let corpus = corpus(&random_lengths(&mut random));
        let batch = corpus.batch(seed, usize::MAX, Cursor::default());
        let (workers, capacity) = (1 + random.below(6), 12 + random.below(60));
        let (total, dearest) = (batch.pairs.iter().map(cost).sum::<u64>(), batch.pairs.iter().map(cost).max().unwrap());
        let shares = batch.divide(workers, capacity, cost);
        assert_eq!(shares.len(), workers);
        let mut covered = 0;
        for ranges in shares {
            let start = covered;
            for range in &ranges {
                assert_eq!(range.start, covered);
                assert!(load(&batch.pairs[range.clone()]) <= capacity && (!range.is_empty() || ranges.len() == 1));
                covered = range.end;
            }
            let share = &batch.pairs[start..covered];
            assert!(share.iter().map(cost).sum::<u64>().abs_diff(total / workers as u64) <= dearest);

            let (mut fewest, mut from) = (1, 0);
            for end in 1..=share.len() {
                if load(&share[from..end]) > capacity {
                    (fewest, from) = (fewest + 1, end - 1);
                }
            }
            assert_eq!(ranges.len(), fewest);
        }
        assert_eq!(covered, batch.pairs.len());
    }
}

#[test]
fn micro_batches_are_even_and_an_idle_rank_gets_an_empty_one() {
    let pair = Pair { source: &[5, 1], target: &[6, 1] };
    let sizes = |pairs, rank: usize, workers, capacity| {
        let batch = Batch { pairs: vec![pair; pairs], next: Cursor::default() };
        batch.divide(workers, capacity, cost)[rank].iter().map(Range::len).collect::<Vec<_>>()
    };
    assert_eq!(sizes(10, 0, 1, 18), [5, 5]);
    assert_eq!(sizes(10, 0, 1, 6), [3, 3, 2, 2]);
    assert_eq!(sizes(10, 1, 2, usize::MAX), [5]);
    assert_eq!([0, 1, 2].map(|rank| sizes(2, rank, 3, 2)), [[1], [0], [1]]);
}

#[test]
fn shares_can_be_cut_into_equally_many_micro_batches() {
    let batch = Batch { pairs: vec![Pair { source: &[5, 1], target: &[6, 1] }; 9], next: Cursor::default() };
    let mut shares = batch.divide(2, 8, cost);
    assert_eq!([shares[0].len(), shares[1].len()], [1, 2]);
    batch.cut_alike(&mut shares, 8);
    assert_eq!(shares, [[0..2, 2..4], [4..7, 7..9]]);
}

#[test]
fn no_pair_is_lost_to_an_extreme_cost() {
    let batch = Batch { pairs: vec![Pair { source: &[5, 1], target: &[6, 1] }; 4], next: Cursor::default() };
    assert_eq!(batch.divide(2, 8, |_| u64::MAX).concat(), [0..2, 2..4]);
    assert_eq!(batch.divide(2, 8, |_| 0).concat(), [0..0, 0..4]);
}
