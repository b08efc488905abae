//! GPUs, their memory, and copies.

use std::sync::Arc;

use shardstep_device::{Arena, DeviceMemory, Error, Event, Gpu, Heap, Stream, gpu_count};

use crate::{TIMEOUT, download, stream, upload};

#[test]
fn a_device_that_is_not_there_is_an_error() {
    assert!(matches!(Gpu::open(usize::MAX), Err(Error::Missing(_) | Error::NoGpu(_))));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_describes_itself() {
    let gpu = Gpu::open(gpu_count().unwrap() - 1).unwrap();
    let about = gpu.properties();
    assert!(!about.name.is_empty() && about.capability >= 50 && about.multiprocessors > 0, "{about:?}");
    assert_ne!(about.uuid, [0; 16]);
    assert!((1..=about.total_bytes).contains(&gpu.free_bytes().unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_out_of_memory_says_how_much_was_wanted() {
    let stream = Arc::new(stream());
    let (gpu, heap) = (stream.gpu(), Heap::new(&stream).unwrap());
    for bytes in [gpu.properties().total_bytes, usize::MAX] {
        let plain = DeviceMemory::new(gpu, bytes).err();
        for error in [plain, heap.alloc(bytes).err(), Arena::new(gpu).unwrap().grow(bytes).err()] {
            assert_eq!(error.unwrap().to_string(), format!("out of GPU memory: {bytes} bytes were wanted"));
        }
    }
    assert!(heap.alloc(1).is_ok());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_arena_grows_in_place() {
    let stream = stream();
    let mut arena = Arena::new(stream.gpu()).unwrap();
    let (start, large) = (arena.address(), 9 << 20);
    arena.grow(100).unwrap();
    // SAFETY: the range is backed, and the arena outlives the downloads.
    unsafe { stream.fill(start, 7, 100) }.unwrap();
    arena.grow(large).unwrap();
    arena.grow(1).unwrap();
    // SAFETY: as above.
    unsafe { stream.fill(start + 100, 9, large - 100) }.unwrap();
    assert_eq!(arena.address(), start);
    assert!((large..2 * large).contains(&arena.bytes()));
    assert!(download(&stream, start, large) == [vec![7; 100], vec![9; large - 100]].concat());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_heap_packs_blocks_and_gives_them_back() {
    let stream = Arc::new(stream());
    let (heap, bytes, count) = (Heap::new(&stream).unwrap(), (2 << 20) + 1000, 500);
    let before = stream.gpu().free_bytes().unwrap();
    let held = || before.saturating_sub(stream.gpu().free_bytes().unwrap());
    let blocks: Vec<_> = (0..count).map(|_| heap.alloc(bytes).unwrap()).collect();
    assert!(blocks.iter().all(|block| block.address() % 256 == 0));
    assert!(held() < bytes * count / 100 * 108, "{} bytes hold {}", held(), bytes * count);
    drop(blocks);
    stream.finish(TIMEOUT).unwrap();
    heap.trim().unwrap();
    assert!(held() < bytes * count / 10);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_copies_rows_and_orders_streams() {
    let stream = stream();
    let (side, copied) = (Stream::new(stream.gpu()).unwrap(), Event::new(stream.gpu()).unwrap());
    let from = upload(&stream, &[1, 2, 3, 4, 5, 6, 7, 8, 9]);
    for (pitch, expected) in [(3, [2, 3, 0, 0, 5, 6, 0, 0, 8, 9]), (0, [2, 3, 0, 0, 2, 3, 0, 0, 2, 3])] {
        let to = upload(&stream, &[0; 10]);
        // SAFETY: the rows lie inside both blocks, which outlive the download.
        unsafe { stream.copy_rows((from.address() + 1, pitch), (to.address(), 4), 2, 3) }.unwrap();
        stream.record(&copied).unwrap();
        side.follow(&copied).unwrap();
        assert_eq!(download(&side, to.address(), 10), expected);
        assert!(copied.is_done().unwrap());
    }
}
