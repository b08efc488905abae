//! Many mixed requests at once, in a cache that is too small for them.

use std::{io::Read, thread};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, HEADERS, Response, Server, and, stat, streamed};
use crate::cli::{Scratch, words};

const CLIENTS: u64 = 25;
const ROUNDS: u64 = 4;
/// For each client in each round, which makes 10,000.
const REQUESTS: usize = 100;

/// A path and a body. Many prompts begin alike.
fn request(random: &mut Rng) -> (&'static str, Value) {
    let (shared, family) = (random.choice([0, 0, 30, 70]).unwrap(), random.u32(1..4));
    let mut ids = Vec::from_iter((0..shared).map(|at| at * family % 100));
    ids.extend((0..random.usize(1..20)).map(|_| random.u32(..100)));
    let (path, prompt) = match random.u8(..3) {
        0 => (COMPLETIONS, json!({"prompt": ids})),
        1 => (COMPLETIONS, json!({"prompt": words(&ids)})),
        _ => (CHAT, json!({"messages": [{"role": "user", "content": words(&ids)}]})),
    };
    let settings = [
        json!({"temperature": 0}),
        json!({"temperature": 0, "repetition_penalty": 1.5}),
        json!({"top_k": 10, "n": 2}),
        json!({"top_p": 0.8, "presence_penalty": 1}),
        json!({"min_p": 0.1, "stop": ["1 w", "w2"]}),
    ];
    let length = if random.u8(..10) == 0 { 40 } else { random.u8(1..8) };
    (
        path,
        and(
            &and(&prompt, random.choice(settings).unwrap()),
            json!({"seed": random.u32(..), "max_tokens": length}),
        ),
    )
}

#[test]
fn oracle_ten_thousand_requests_get_their_own_answers_in_steady_memory() {
    let (model, mut random) = (Scratch::chatty(), Rng::with_seed(0));
    let requests = Vec::from_iter((0..300).map(|_| request(&mut random)));
    let alone = Server::new(&model, "--max-running 1");
    let expected = Vec::from_iter(requests.iter().map(|(path, body)| alone.post(path, body).gist()));
    drop(alone);

    let server = Server::new(&model, "--max-running 32 --max-length 256 --cache-tokens 768");
    let client = |mut random: Rng| {
        for _ in 0..REQUESTS {
            let index = random.usize(..requests.len());
            let (path, body) = &requests[index];
            match random.u8(..20) {
                0 => drop(server.begin(path, body)),
                1 => {
                    let long = and(&streamed(body), json!({"max_tokens": 150}));
                    assert!(server.begin(path, &long).read_exact(&mut [0; 300]).is_ok());
                }
                2 => {
                    let text = body.to_string();
                    let cut =
                        server.send(&format!("POST {path}"), HEADERS, &text[..random.usize(..text.len())]);
                    Response::read(cut).assert_refused(400, "JSON");
                }
                3 => server
                    .post(path, &and(body, json!({"max_tokens": 256})))
                    .assert_refused(400, "`max_tokens`"),
                4..12 => assert_eq!(server.post(path, body).gist(), expected[index], "{body}"),
                _ => assert_eq!(server.post(path, &streamed(body)).gist(), expected[index], "{body}"),
            }
        }
    };
    let resident_pages = Vec::from_iter((0..ROUNDS).map(|round| {
        thread::scope(|scope| {
            for seed in round * CLIENTS..(round + 1) * CLIENTS {
                scope.spawn(move || client(Rng::with_seed(seed)));
            }
        });
        server.wait_until_idle();
        stat(server.child.id(), 24).unwrap()
    }));
    println!("resident pages after each round: {resident_pages:?}");
    // The first half compiles programs and fills the allocator's pools. 512 pages are 420 bytes for each later request.
    assert!(resident_pages[3] <= resident_pages[1] + 512, "{resident_pages:?}");
    assert!(server.metric("preemptions_total") > 0.0 && server.metric("cached_tokens_total") > 0.0);
    assert_eq!(server.log(), "");
}
