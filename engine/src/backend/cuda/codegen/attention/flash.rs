//! Flash attention on the tensor cores: how its work is cut into tiles and tasks, and the call of `flash.cuh`.

use super::{paged, reads_early, score};
use crate::{
    backend::cuda::codegen::{
        launch::{MappedLines, WARP},
        scalar::{constant, stored_type},
        source::{CudaSource, emit},
        tensor_cores::{self, FRAGMENT, TILE_ALIGNMENT, WARPGROUP, tile_bytes},
    },
    dtype::DType,
    ir::{
        kernel::Axis,
        local::volume,
        program::{Attend, FlashPass, Strided},
    },
};

/// The tiles of so many heads start together that their other rows take up this much of the cache.
const CACHED_BYTES: usize = 8 << 20;
/// They are at least so many tasks for each block.
const LEAST_ROUNDS: usize = 3;
/// With fewer queries than this, the heads that share keys share a tile.
const FEW_QUERIES: usize = 128;
/// The keys that are worth a split of their own.
const LEAST_SPLIT_KEYS: usize = 128;
const MOST_SPLITS: usize = 64;
/// Where the rows' lengths differ, one with more keys than this would outlast the others, and so is split however many there are.
const LONG_KEYS: usize = 1024;
/// The most such splits, and the workspace that they may take.
const MOST_UNEVEN_SPLITS: usize = 16;
const UNEVEN_SHARE_BYTES: usize = 40 << 20;
/// Decoding could read so many bytes in the time that a task takes to start and to end.
const TASK_BYTES: usize = 32 << 10;
/// With keys and values of up to so many bytes, a short step of decoding would spend its time at the barriers.
const NARROW_ROW_BYTES: usize = 256;
/// What a thread needs besides its matrices.
const SPARE_REGISTERS: usize = 32;
/// A multiprocessor has four schedulers, each with this many registers for a lane.
const SCHEDULER_REGISTERS: usize = 512;
const MOST_WARPS: usize = 2 * WARPGROUP;
const MOST_STAGES: usize = 6;

/// The shape of a block, which `flash.cuh` explains.
#[derive(Clone, Copy)]
struct FlashTiling {
    warps: usize,
    others: usize,
    own_stages: usize,
    stages: usize,
    /// The blocks on a multiprocessor.
    resident: usize,
}

struct Flash<'a> {
    attend: &'a Attend,
    dtype: DType,
    /// The heads in a row that one task takes.
    members: usize,
    groups: usize,
    /// The own rows of a group, and the others of a head.
    rows: usize,
    others: usize,
}

/// Gives the number of blocks. A function `head` is in scope.
pub(super) fn write(source: &mut CudaSource, attend: &Attend, heads: &[Axis], lengths: &str) -> usize {
    let flash = Flash::of(attend, source.dtype(attend.q.buffer));
    let tiling = flash.tiling(source);
    let FlashTiling { warps, others, own_stages, stages, resident } = tiling;
    let Flash { dtype, members, groups, rows, .. } = flash;
    let tiles = groups.saturating_mul(rows.div_ceil(warps * FRAGMENT));
    let splits = flash.splits(source, tiles);
    let arrivals = if splits > 1 { source.reserve_counters(tiles) } else { None };
    let (splits, arrivals) = arrivals.map_or((1, "nullptr".into()), |arrivals| (splits, arrivals));
    let [key_depth, value_depth] = flash.depths();
    let share_bytes =
        if splits > 1 { groups * rows * splits * (value_depth + 4) * size_of::<f32>() } else { 0 };
    let shares = source.reserve_workspace(share_bytes);
    let jobs = tiles.saturating_mul(splits);
    let blocks = jobs.min(source.target.multiprocessors * resident);
    let are_alike = flash.others <= others || (attend.reach == attend.keys && !attend.hides_keys());
    let is_uneven = flash.is_uneven() && splits > 1;
    let claims = if is_uneven { tiles } else { jobs } > blocks && !are_alike && u32::try_from(jobs).is_ok();
    let next_task = claims.then(|| source.reserve_counters(1)).flatten().unwrap_or("nullptr".into());

    let [registers, fetch_registers] = flash.registers_moved(source, tiling);
    source.threads = (warps + if registers > 0 { WARPGROUP } else { 1 }) * WARP;
    source.resident_blocks = resident;
    source.reserve_stage(flash.shared_bytes(tiling));
    source.count_to(jobs.max(rows));
    source.count_to(share_bytes);
    let head_bytes = flash.others.saturating_mul((key_depth + value_depth) * dtype.bytes()).max(1);
    let sharers = if attend.pass == FlashPass::DkDv { 1 } else { attend.sharers() };
    let cached = CACHED_BYTES.div_ceil(head_bytes).saturating_mul(sharers) / members;
    // The long tasks of the last such run must start well before the end.
    let together =
        groups.div_ceil((groups / cached.max(LEAST_ROUNDS * blocks * groups / jobs).max(1)).max(1));
    let mut outs =
        attend.outs.iter().zip(attend.out_widths()).take(if attend.pass == FlashPass::DkDv { 2 } else { 1 });
    let are_aligned =
        outs.all(|(out, width)| out.as_ref().is_none_or(|out| out.has_vectorised_rows(width, 8)));
    let by_warpgroups = tensor_cores::by_warpgroups(source, dtype);
    let is_early = flash.is_bound_by_memory() && attend.cover.is_none() && reads_early(source, attend);
    let constants = [
        ("KEY", attend.key_width),
        ("VALUE", attend.value_width),
        ("WANTS_FIRST", attend.outs[0].is_some().into()),
        ("WANTS_SECOND", attend.outs[1].is_some().into()),
        ("ALIGNED_RESULTS", are_aligned.into()),
        ("WARPS", warps),
        ("OWN_LINES", (warps * FRAGMENT).min(rows)),
        ("OTHERS", others),
        ("OWN_STAGES", own_stages),
        ("STAGES", stages),
        ("MEMBERS", members),
        ("SPLITS", splits),
        ("LEAST_SPLIT_STEPS", flash.least_split_keys().div_ceil(others)),
        ("LONG_STEPS", if is_uneven { LONG_KEYS.div_ceil(others) } else { 0 }),
        ("EARLY", is_early.into()),
        ("PAGE_LINES", paged::PAGE_LINES),
        ("TOGETHER", together),
        ("REGISTERS", registers),
        ("FETCH_REGISTERS", fetch_registers),
        ("TAKES_TURNS", (by_warpgroups && warps > WARPGROUP).into()),
    ];
    constants.into_iter().for_each(|(name, value)| source.define(name, value));
    source.include(&format!("constexpr FlashPass PASS = FlashPass::{:?};\n", attend.pass));
    tensor_cores::include(source, dtype, &[others], &[key_depth, value_depth]);
    source.include(include_str!("flash.cuh"));
    source.include(include_str!("../slot.cuh"));
    source.include(include_str!("paged.cuh"));
    source.include(include_str!("fetch.cuh"));
    source.include(include_str!("multiply.cuh"));

    let loaders = flash.loaders(source, tiling).join(", ");
    let slots = score::declare(source, attend).join(", ");
    let (live_groups, scale) = (source.points(heads), constant(attend.scale, dtype));
    emit!(
        source,
        "const Flash flash = {{{live_groups} / {members}, {lengths}, {scale}, {next_task}, {arrivals}, (float*){shares},"
    );
    emit!(source, "    head, {loaders}, {slots}}};");
    emit!(source, "flash_attention<{}>(flash, stage);", stored_type(dtype));
    blocks
}

impl<'a> Flash<'a> {
    fn of(attend: &'a Attend, dtype: DType) -> Self {
        let [queries, keys] = [&attend.queries, &attend.keys].map(|count| count.bound());
        let (members, rows, others) = match attend.pass {
            FlashPass::DkDv => (attend.summed_heads, keys, queries),
            _ if queries < FEW_QUERIES => (attend.sharers(), queries * attend.sharers(), keys),
            _ => (1, queries, keys),
        };
        Flash { attend, dtype, members, groups: volume(&attend.batch) / members, rows, others }
    }

    fn depths(&self) -> [usize; 2] {
        [self.attend.key_width, self.attend.value_width].map(|width| width.next_multiple_of(FRAGMENT))
    }

    /// Those of a key and its value.
    fn row_bytes(&self) -> usize {
        self.depths().iter().sum::<usize>() * self.dtype.bytes()
    }

    fn has_dp(&self) -> bool {
        self.attend.pass != FlashPass::Forward && self.attend.outs[0].is_some()
    }

    /// Whether it is decoding: few queries that read many keys.
    fn is_bound_by_memory(&self) -> bool {
        self.attend.pass == FlashPass::Forward
            && self.rows <= WARPGROUP * FRAGMENT
            && self.others > 2 * self.rows.max(32)
    }

    /// Whether it is decoding rows whose lengths only the device knows.
    fn is_uneven(&self) -> bool {
        self.is_bound_by_memory() && self.attend.first_key.is_some()
    }

    /// A step that looks its keys up may take twice as long.
    fn least_split_keys(&self) -> usize {
        if self.attend.slots.is_empty() { LEAST_SPLIT_KEYS } else { LEAST_SPLIT_KEYS / 2 }
    }

    /// What a multiplying thread needs for steps of `others` rows.
    fn registers(&self, others: usize) -> usize {
        let ([key, value], [first, second]) =
            (self.depths(), self.attend.outs.each_ref().map(Option::is_some));
        let (results, scores) = match self.attend.pass {
            FlashPass::Forward => (value, others),
            _ => (usize::from(first) * key + usize::from(second) * value, others * (1 + usize::from(first))),
        };
        let slopes = if self.has_dp() && self.attend.function.change.is_some() { others / 2 } else { 0 };
        let operands = if self.dtype.is_half() { others / 4 } else { others / 2 + 40 };
        (results + scores) / 2 + slopes + operands + SPARE_REGISTERS
    }

    /// The registers of a multiplying and of a fetching thread, if they differ, which takes compute capability 9.0.
    fn registers_moved(&self, source: &CudaSource, tiling: FlashTiling) -> [usize; 2] {
        match (source.target.warpgroups, tiling.warps) {
            (true, MOST_WARPS) if self.registers(tiling.others) > 232 => [240, 24],
            (true, MOST_WARPS) => [232, 40],
            _ => [0, 0],
        }
    }

    fn shared_bytes(&self, FlashTiling { warps, others, own_stages, stages, .. }: FlashTiling) -> usize {
        let [key, value] = self.depths().map(|depth| move |lines| tile_bytes(self.dtype, lines, depth));
        let own =
            key(warps * FRAGMENT) + if self.has_dp() { value(warps * FRAGMENT) } else { TILE_ALIGNMENT };
        let statistics = if self.attend.pass == FlashPass::DkDv { 2 * others * size_of::<f32>() } else { 0 };
        let notes = stages * statistics + 512;
        own_stages * own + stages * (key(others) + value(others)) + notes.next_multiple_of(TILE_ALIGNMENT)
    }

    fn fits(&self, source: &CudaSource, tiling: FlashTiling) -> bool {
        let on_scheduler = ((tiling.warps + 1) * tiling.resident).div_ceil(4);
        let registers = match self.registers_moved(source, tiling) {
            [0, _] => (SCHEDULER_REGISTERS / on_scheduler / 8 * 8).min(255),
            [moved, _] => moved,
        };
        self.registers(tiling.others) <= registers
            && self.shared_bytes(tiling) <= source.target.shared_bytes_of_each(tiling.resident)
    }

    /// Long steps come first, then many own rows, which share what is fetched, and then long rings.
    fn tiling(&self, source: &CudaSource) -> FlashTiling {
        let unit = if tensor_cores::by_warpgroups(source, self.dtype) { WARPGROUP } else { 1 };
        let tiles = self.groups.saturating_mul(self.rows.div_ceil(WARPGROUP * FRAGMENT));
        // Few tiles are better small, and spread over more multiprocessors.
        let are_few = tiles <= source.target.multiprocessors;
        let most_warps = if are_few { WARPGROUP } else { MOST_WARPS };
        let most_warps = most_warps.min(self.rows.div_ceil(FRAGMENT).next_multiple_of(unit));
        let has_short_steps = self.is_bound_by_memory() && (are_few || self.row_bytes() > NARROW_ROW_BYTES);
        let most_others = if has_short_steps || unit == 1 { 64 } else { 128 };
        let most_others = most_others.min(self.others.max(1).next_multiple_of(FRAGMENT));
        let mut best = FlashTiling { warps: unit, others: FRAGMENT, own_stages: 1, stages: 2, resident: 1 };
        let merit = |tiling: FlashTiling| {
            let FlashTiling { warps, others, own_stages, stages, resident } = tiling;
            // A block that has just one task needs room for just one tile of own rows.
            let own_stages = if are_few { 2 - own_stages } else { own_stages };
            (
                (warps * resident).min(MOST_WARPS) * others.min(48),
                warps,
                resident.min(2),
                others,
                own_stages,
                resident,
                stages,
            )
        };
        // Several blocks on a multiprocessor hide each other's starts and ends, if there are so many tasks.
        let jobs = if self.is_bound_by_memory() { tiles * self.splits(source, tiles) } else { tiles };
        let most_resident = jobs.div_ceil(source.target.multiprocessors).clamp(1, 3);
        for warps in (unit..=most_warps).step_by(unit) {
            for others in [16, 32, 48, 64, 96, 128].into_iter().filter(|&others| others <= most_others) {
                for resident in 1..=if warps > WARPGROUP { 1 } else { most_resident } {
                    for (own_stages, stages) in
                        (1..=2).flat_map(|own| (2..=MOST_STAGES).map(move |stages| (own, stages)))
                    {
                        let tiling = FlashTiling { warps, others, own_stages, stages, resident };
                        if self.fits(source, tiling) && merit(tiling) > merit(best) {
                            best = tiling;
                        }
                    }
                }
            }
        }
        best
    }

    /// The keys are split only as far as that evens out the multiprocessors' work.
    fn splits(&self, source: &CudaSource, tiles: usize) -> usize {
        let units = source.target.multiprocessors;
        if self.attend.pass != FlashPass::Forward || self.attend.outs[0].is_none() {
            return 1;
        }
        let share_bytes = (self.groups * self.rows * (self.depths()[1] + 4) * size_of::<f32>()).max(1);
        let of_long = if self.is_uneven() {
            (self.others / LONG_KEYS).min(UNEVEN_SHARE_BYTES / share_bytes).clamp(1, MOST_UNEVEN_SPLITS)
        } else {
            1
        };
        if tiles > 2 * units {
            return of_long;
        }
        // Merging takes about as long as the least split does, and longer for each row and split.
        let merging =
            |splits: usize| if splits > 1 { LEAST_SPLIT_KEYS + splits * self.rows.min(128) / 2 } else { 0 };
        let start = if self.is_bound_by_memory() { TASK_BYTES / self.row_bytes().max(1) } else { 64 };
        let time = |&splits: &usize| {
            (tiles * splits).div_ceil(units) * (self.others.div_ceil(splits) + start) + merging(splits)
        };
        let most = (self.others / self.least_split_keys()).clamp(1, MOST_SPLITS);
        (1..=most).min_by_key(time).unwrap_or(1).max(of_long)
    }

    /// Those of the two own matrices, and of the two others.
    fn loaders(&self, source: &mut CudaSource, tiling: FlashTiling) -> [String; 4] {
        let Attend { q, k, v, given, key_width, value_width, .. } = self.attend;
        let of_queries = [Some((q, *key_width)), given.as_ref().map(|given| (&given[0], *value_width))];
        let of_keys = [Some((k, *key_width)), Some((v, *value_width))];
        let by_key = self.attend.pass == FlashPass::DkDv;
        let (own, others) = if by_key { (of_keys, of_queries) } else { (of_queries, of_keys) };
        let own = own.map(|matrix| matrix.filter(|_| by_key || self.members == 1));
        let mut loader = |matrix: Option<(&Strided, usize)>, lines: usize| {
            if let Some((tensor, width)) = matrix.filter(|(tensor, _)| source.slot(tensor.buffer).is_some()) {
                return paged::loader(source, self.attend, tensor, [lines, width], self.is_bound_by_memory())
                    .unwrap_or_else(|| tensor_cores::lookup_loader(source, tensor.buffer));
            }
            let mapped = matrix.map(|(tensor, width)| MappedLines {
                buffer: tensor.buffer,
                pitch: tensor.strides[self.attend.batch.len()],
                width,
                lines,
                panels: tensor_cores::joined_panels(self.dtype, width, width),
                reads_ahead: true,
            });
            let mapped = mapped.filter(|lines| tensor_cores::can_map(source, lines));
            tensor_cores::loader(source, mapped, self.is_bound_by_memory())
        };
        let rows = tiling.warps * FRAGMENT;
        [
            loader(own[0], rows),
            loader(own[1], rows),
            loader(others[0], tiling.others),
            loader(others[1], tiling.others),
        ]
    }
}
