//! `lockstep serve`, on loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Running, Sandbox, wait_until};

const MARIAN: &str = "--model golden/pretrained/marian/model --source-lang en --target-lang deu --max-decode-length 12";
const FORM: &str = "application/x-www-form-urlencoded";

struct Client(String);

fn serve(sandbox: &Sandbox, flags: &str) -> (Running, Client) {
    let mut server = sandbox.start(&format!("serve --port 0 {flags}"));
    let port = server.logged_after("listening on http://127.0.0.1:");
    (server, Client(format!("127.0.0.1:{port}")))
}

impl Client {
    fn open(&self, line: &str, content_type: &str, length: usize) -> TcpStream {
        let mut stream = TcpStream::connect(&self.0).unwrap();
        let head = format!(
            "{line} HTTP/1.1\r\nconnection: close\r\ncontent-type: {content_type}\r\ncontent-length: {length}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    fn send(&self, line: &str, content_type: &str, body: &str) -> (u16, String) {
        let mut stream = self.open(line, content_type, body.len());
        stream.write_all(body.as_bytes()).unwrap();
        answer(stream)
    }

    fn post(&self, body: Value) -> (u16, Value) {
        let (status, answer) = self.send("POST /translate", "application/json", &body.to_string());
        (status, serde_json::from_str(&answer).unwrap())
    }

    #[track_caller]
    fn translate(&self, text: &str) -> String {
        let (status, answer) = self.post(json!({"q": text, "source": "en", "target": "de"}));
        assert_eq!(status, 200, "{answer}");
        answer["translatedText"].as_str().unwrap().into()
    }

    fn metric(&self, name: &str) -> f64 {
        let (_, text) = self.send("GET /metrics", "", "");
        text.lines().find_map(|line| line.strip_prefix(&format!("lockstep_{name} "))).unwrap().parse().unwrap()
    }
}

fn answer(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.into())
}

fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

fn worker(server: &Running) -> u32 {
    fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.id()))
        .unwrap()
        .split_whitespace()
        .last()
        .unwrap()
        .parse()
        .unwrap()
}

fn translated(sandbox: &Sandbox, flags: &str) -> Vec<String> {
    sandbox
        .run(&format!("translate --input en {flags}"))
        .succeeds()
        .output
        .lines()
        .map(|line| line.trim().into())
        .collect()
}

#[test]
fn concurrent_clients_get_translates_answers_each_with_its_own_search() {
    let sandbox = Sandbox::new();
    let sources = sandbox.lines("en");
    let (_server, client) = serve(&sandbox, &format!("{MARIAN} --beam-size 4"));
    let searches = [(4, 1.0), (1, 1.0), (2, 3.0)];
    let expected =
        searches.map(|(beam, alpha)| translated(&sandbox, &format!("{MARIAN} --beam-size {beam} --alpha {alpha}")));
    assert!(expected[0] != expected[1] && expected[0] != expected[2]);
    thread::scope(|scope| {
        for ((beam, alpha), expected) in searches.into_iter().zip(&expected) {
            for (source, expected) in sources.iter().zip(expected) {
                let request = json!({"q": source, "source": "en", "target": "deu", "beam_size": beam, "alpha": alpha});
                scope.spawn(|| assert_eq!(client.post(request), (200, json!({"translatedText": *expected}))));
            }
        }
    });
    assert_eq!(client.metric("sentences_total"), 120.0);

    let ([a, b, ..], [x, y, ..]) = (&sources[..], &expected[0][..]) else { panic!() };
    assert_eq!(client.translate(&format!("{a} {b}\r\n\r\n {a}")), format!("{x} {y}\r\n\r\n {x}"));
    let (_, list) =
        client.post(json!({"q": [a, "", b], "source": "en", "target": "de", "alternatives": 2, "format": "text"}));
    assert_eq!(list["translatedText"], json!([x, "", y]));
    assert_eq!([0, 1].map(|at| list["alternatives"][at].as_array().unwrap().len()), [2, 0]);
    let form = format!("q={}&source=en&target=de", a.replace(' ', "+"));
    let part = |(name, value): (&str, &str)| {
        format!("--x\r\ncontent-disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let parts = [("q", a.as_str()), ("source", "en"), ("target", "de")].map(part).concat() + "--x--\r\n";
    for (line, content_type, body) in [
        ("POST /translate", FORM, form.as_str()),
        (&format!("POST /translate?{form}"), "", ""),
        ("POST /translate", "multipart/form-data; boundary=x", &parts),
    ] {
        assert_eq!(client.send(line, content_type, body), (200, json!({"translatedText": x}).to_string()));
    }
}

#[test]
fn a_multilingual_model_offers_its_languages() {
    let sandbox = Sandbox::new();
    let model = "--model golden/pretrained/nllb/model --max-decode-length 12";
    let (_server, client) = serve(&sandbox, model);
    let languages: Vec<Value> = serde_json::from_str(&client.send("GET /languages", "", "").1).unwrap();
    let english = languages.iter().find(|language| language["code"] == "eng_Latn").unwrap();
    assert!(english["name"] == "English" && english["targets"].as_array().unwrap().contains(&"fra_Latn".into()));
    let answers = [("de", "deu_Latn"), ("fra_Latn", "fra_Latn")].map(|(asked, own)| {
        let expected = translated(&sandbox, &format!("{model} --source-lang eng_Latn --target-lang {own}"));
        assert_eq!(
            client.post(json!({"q": sandbox.lines("en"), "source": "en", "target": asked})).1["translatedText"],
            json!(expected)
        );
        expected
    });
    assert_ne!(answers[0], answers[1]);
}

#[test]
fn a_model_that_needs_a_tag_refuses_text_without_one() {
    let sandbox = Sandbox::new();
    sandbox.train_on("run", "--source en --target de --tags <2de> --vocab-size 300 --train-steps 1").succeeds();
    let (_server, client) = serve(&sandbox, "--model run --max-decode-length 2");
    let post = |text: &str| client.post(json!({"q": text, "source": "en", "target": "de"}));
    assert_eq!(post("<2de> A dog runs. It is fast.\n\nYes.").0, 200);
    let (status, answer) = post("A dog runs.");
    assert!(status == 400 && answer["error"].as_str().unwrap().contains("<2de>"), "{answer}");
}

#[test]
fn what_is_not_supported_or_over_a_limit_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("keys", "\u{feff}first\r\n\r\n# team\r\nsecond\r\n");
    let (_server, client) = serve(&sandbox, &format!("{MARIAN} --beam-size 2 --api-key-file keys"));
    let stalled = client.open("POST /translate", FORM, 10);
    let mut idle = TcpStream::connect(&client.0).unwrap();
    for (field, value, status, phrase) in [
        ("api_key", json!("second"), 200, "translatedText"),
        ("api_key", json!(null), 403, "api_key"),
        ("api_key", json!("# team"), 403, "Invalid API key"),
        ("format", json!("html"), 400, "format"),
        ("source", json!("auto"), 400, "detect"),
        ("target", json!("fr"), 400, "fr is not supported"),
        ("glossary", json!("x"), 400, "glossary"),
        ("beam_size", json!(3), 400, "from 1 to 2"),
        ("alternatives", json!(2), 400, "below the beam size"),
        ("alternatives", json!(-1), 400, "whole number"),
        ("q", json!(null), 400, "missing q"),
        ("q", json!([1]), 400, "must be text"),
        ("q", json!("dog ".repeat(2000)), 400, "tokens, and the limit"),
        ("q", json!("A dog.\n".repeat(1001)), 413, "1000 sentences"),
        ("q", json!("a".repeat(300_000)), 413, "256 KiB"),
    ] {
        let mut request = json!({"q": "A dog.", "source": "en", "target": "de", "api_key": "first"});
        request[field] = value;
        let (found, answer) = client.post(request);
        assert!(found == status && answer.to_string().contains(phrase), "{field}: {found} {answer}");
    }
    for (line, content_type, body, status) in [
        ("POST /translate", "application/json", "{\"q\":", 400),
        ("POST /translate", FORM, "q=%ff&source=en&target=de&api_key=first", 400),
        ("POST /translate", "text/plain", "A dog.", 415),
        ("GET /translate", "", "", 405),
        ("POST /detect", "", "", 404),
        ("GET /health", "", "", 200),
    ] {
        assert_eq!(client.send(line, content_type, body).0, status, "{line} {body}");
    }
    assert_eq!(answer(stalled).0, 408);
    idle.read_to_end(&mut Vec::new()).unwrap();
    sandbox.write("keys", "\n");
    sandbox.run(&format!("serve {MARIAN} --port 0 --api-key-file keys")).is_refused(&["has no key"]);
    sandbox.run(&format!("serve {MARIAN} --port {}", client.0.split_once(':').unwrap().1)).is_refused(&["--port"]);
}

#[test]
fn it_outlives_a_worker_bounds_its_queue_and_finishes_its_requests_on_a_signal() {
    let sandbox = Sandbox::new();
    let (mut server, client) = serve(&sandbox, &format!("{MARIAN} --greedy --max-decode-length 2"));
    let expected = client.translate("A dog.");
    signal(worker(&server), Signal::KILL);
    server.wait_for_log("starting another");
    assert_eq!(client.translate("A dog."), expected);

    let (text, frozen) = ("A dog.\n".repeat(1000), worker(&server));
    signal(frozen, Signal::STOP);
    thread::scope(|scope| {
        let waiting = [(); 4].map(|()| scope.spawn(|| client.translate(&text)));
        wait_until(|| client.metric("queued_sentences") == 4000.0);
        assert_eq!(client.post(json!({"q": "A dog.", "source": "en", "target": "de"})).0, 503);
        signal(frozen, Signal::KILL);
        signal(server.id(), Signal::TERM);
        waiting.into_iter().for_each(|client| assert!(client.join().unwrap() == format!("{expected}\n").repeat(1000)));
    });
    server.finish().succeeds();
}

#[test]
fn with_watch_it_takes_up_a_new_best_model_but_no_damaged_one() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("test.en", &sandbox.lines("en")[..2]);
    sandbox.write_lines("test.de", &sandbox.lines("de")[..2]);
    let flags = "--source en --target de --vocab-size 300 --bleu-source test.en --bleu-ref test.de --best-metric loss";
    sandbox.train_on("run", &format!("{flags} --train-steps 1")).succeeds();
    let (mut server, client) = serve(&sandbox, "--model run --watch");
    let source = &sandbox.lines("en")[0];
    let first = client.translate(source);
    sandbox.train_on("run", &format!("{flags} --train-steps 60")).succeeds();
    server.wait_for_log("best, of step 60");
    let second = client.translate(source);
    assert!(second != first && second == translated(&sandbox, "--model run/best")[0]);

    sandbox.write("run/best/damaged", "x");
    fs::rename(sandbox.path("run/best/damaged"), sandbox.path("run/best/model.safetensors")).unwrap();
    server.wait_for_log("model.safetensors");
    assert_eq!(client.translate(source), second);
}

#[test]
#[ignore = "needs scripts/with-simulated-gpus"]
fn it_serves_from_a_gpu() {
    let sandbox = Sandbox::new();
    let flags = format!("{MARIAN} --max-decode-length 3 --decode-batch-size 2 --max-length 32");
    let [cpu, gpu] = [sandbox.clone(), sandbox.on_gpus(1)].map(|sandbox| {
        let (_server, client) = serve(&sandbox, &flags);
        client.translate("A dog. A cat.")
    });
    assert_eq!(cpu, gpu);
}
