//! The remote cache: sharing through nginx, secrets, and servers that are down, slow, full or wrong.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
    sync::{Arc, Barrier},
};

use super::{store::statistic, *};
use crate::support::{HIP, MockServer, Nginx, Request, assert_mentions, respond, stall, unused_port};

/// A busy test machine must not pass for a slow server.
const PATIENT: &str = "FATLINK_CACHE_TIMEOUT=60";

/// Links with an empty local cache, and gives what was printed.
#[track_caller]
fn link_on_new_machine(project: &Project, settings: &str) -> String {
    project.ok(&format!("rm -rf cache out.so; export {PATIENT}; export {settings}; {LINK}")).stderr
}

fn uploading_to(nginx: &Nginx) -> String {
    format!("FATLINK_CACHE_URL={} FATLINK_CACHE_UPLOAD=1 FATLINK_CACHE_TOKEN={}", nginx.url, Nginx::WRITE_TOKEN)
}

#[track_caller]
fn assert_one_note(log: &str, words: &str) {
    assert_eq!(log.matches("note: the remote cache").count(), 1, "{log}");
    assert_mentions(log, &[words]);
}

#[test]
fn another_machine_compiles_no_part_and_gets_the_same_bytes() {
    let project = hip_project("gfx90a,gfx942");
    project.hip("k", "gfx90a,gfx942", &format!("{KERNEL} __global__ void other(int *p) {{ *p = 2; }}"));
    let nginx = Nginx::start(&project);
    let parts = "FATLINK_INCREMENTAL=1 FATLINK_PART_SIZE=0";
    let reading = format!("{parts} FATLINK_CACHE_URL={}/ FATLINK_CACHE_TOKEN={}", nginx.url, Nginx::READ_TOKEN);

    assert_eq!(link_on_new_machine(&project, &reading), "");
    let expected = project.read("out.so");
    assert_eq!(project.sh("grep -oE 'GET|PUT' access.log | sort -u"), "GET");
    assert_eq!(link_on_new_machine(&project, &format!("{parts} {}", uploading_to(&nginx))), "");
    let job_count = statistic(&project, "misses");
    assert_eq!(project.sh("ls served/fatlink | wc -l"), job_count.to_string());

    let log = link_on_new_machine(&project, &format!("{reading} FATLINK_EXPLAIN=1"));
    let part_count = log.matches("gfx942 part ").count();
    let summary = format!("gfx942: 0 of {part_count} parts compiled, {part_count} from the remote cache, 0.0 s");
    assert_mentions(&log, &[&summary]);
    assert!(project.read("out.so") == expected);

    // What was downloaded is now in the local cache.
    project.sh(&format!(": >access.log; {reading} {LINK}; test ! -s access.log"));
    let counts = ["local_hits", "remote_hits", "misses"].map(|name| statistic(&project, name));
    assert_eq!(counts, [job_count, job_count, 0]);
    let report = project.sh("$FATLINK cache");
    assert_mentions(&report, &[&format!("remote {job_count}\n"), "s of device jobs"]);
    assert!(!report.contains("saved    0.0 s"), "{report}");

    project.sh(&format!("{reading} FATLINK_CACHE=off {LINK}; test ! -s access.log"));
}

#[test]
fn a_damaged_or_misplaced_entry_is_not_used_and_an_upload_repairs_it() {
    let project = hip_project("gfx90a,gfx942");
    let nginx = Nginx::start(&project);
    let uploading = uploading_to(&nginx);
    link_on_new_machine(&project, &uploading);
    let expected = project.read("out.so");
    for damage in [
        "truncate -s -9 $1",
        "printf xxxx | dd of=$1 bs=1 seek=300 conv=notrunc",
        "mv $1 one; mv $2 $1; mv one $2",
        "echo more >>$2",
    ] {
        project.sh(&format!("set -- served/fatlink/*; {damage}"));
        assert_one_note(&link_on_new_machine(&project, &uploading), "an answer that is not used");
        assert!(project.read("out.so") == expected);
        assert_eq!(link_on_new_machine(&project, &uploading), "");
        assert_eq!(statistic(&project, "remote_hits"), 2);
    }
}

#[test]
fn certificates_are_checked() {
    let project = hip_project("gfx90a");
    let nginx = Nginx::start_with_tls(&project);
    let uploading = uploading_to(&nginx);
    let trusting = format!("{uploading} SSL_CERT_FILE=$PWD/authority.pem");
    assert_one_note(&link_on_new_machine(&project, &uploading), "is not trusted");
    assert_one_note(&link_on_new_machine(&project, &trusting.replace("127.0.0.1", "localhost")), "is not trusted");
    project.sh("test ! -e served");
    for remote_hits in [0, 1] {
        assert_eq!(link_on_new_machine(&project, &trusting), "");
        assert_eq!(statistic(&project, "remote_hits"), remote_hits);
    }
}

#[test]
fn entries_are_downloaded_side_by_side() {
    let project = hip_project(THREE_GPUS);
    let all_have_asked = Arc::new(Barrier::new(3));
    let server = MockServer::start(move |_, stream| {
        all_have_asked.wait();
        respond(stream, "404 Not Found", b"")
    });
    assert_eq!(link_on_new_machine(&project, &format!("FATLINK_CACHE_URL={}", server.url)), "");
    assert_eq!(server.requests().len(), 3);
}

#[test]
fn a_bad_server_costs_one_note() {
    type Answer = fn(&Request, &mut TcpStream) -> io::Result<()>;
    let endless: Answer = |_, stream| {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        io::copy(&mut io::repeat(b'x'), stream).map(drop)
    };
    let full: Answer = |request, stream| {
        respond(stream, if request.method == "PUT" { "507 Insufficient Storage" } else { "404 Not Found" }, b"")
    };
    let cases: [(Answer, &str); 7] = [
        (|_, _| Ok(()), "closed the connection"),
        (|_, stream| stream.write_all(b"SSH-2.0\r\n\r\n"), "not valid HTTP"),
        (|_, stream| respond(stream, "200 OK", b"<html>Please log in</html>"), "that is not used"),
        (|_, stream| respond(stream, "503 \x1b[2J", b""), "remote cache"),
        (|_, stream| respond(stream, "302 Found\r\nLocation: /again", b""), "redirect"),
        (endless, "that is not used"),
        (full, "an upload with 507 Insufficient Storage"),
    ];
    let project = hip_project("gfx90a,gfx942");
    project.sh(LINK);
    let expected = project.read("out.so");
    let urls = cases.map(|(answer, words)| (MockServer::start(answer).url, words));
    let unusable =
        [(format!("http://127.0.0.1:{}", unused_port()), "refused"), ("cache".to_owned(), "must be an http")];
    for (url, words) in urls.into_iter().chain(unusable) {
        let log = link_on_new_machine(&project, &format!("FATLINK_CACHE_URL={url} FATLINK_CACHE_UPLOAD=1"));
        assert_one_note(&log, words);
        assert!(!log.contains('\x1b') && project.read("out.so") == expected, "{log}");
    }
}

/// None of these servers would ever finish, so the links end only because they give up.
#[test]
fn a_slow_server_is_given_up_once_for_the_whole_link() {
    let project = hip_project("gfx90a,gfx942");
    let nginx = Nginx::start(&project);
    link_on_new_machine(&project, &uploading_to(&nginx));
    let expected = project.read("out.so");
    let served = project.path("served/fatlink");
    let halfway = MockServer::start(move |request, stream| {
        let entry = fs::read(served.join(&request.path[1..]))?;
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", entry.len())?;
        stream.write_all(&entry[..entry.len() / 2])?;
        stall(stream)
    });
    let on_uploads =
        MockServer::start(
            |request, stream| {
                if request.method == "PUT" { stall(stream) } else { respond(stream, "404 Not Found", b"") }
            },
        );
    let impatient = |server: &MockServer| {
        format!("FATLINK_CACHE_URL={} FATLINK_CACHE_UPLOAD=1 FATLINK_CACHE_TIMEOUT=0.3", server.url)
    };
    for server in [halfway, on_uploads] {
        assert_one_note(&link_on_new_machine(&project, &impatient(&server)), "stopped waiting for it after 0.3 s");
        assert!(project.read("out.so") == expected);
    }

    // HIP's old driver starts fatlink once for each GPU.
    let silent = MockServer::start(|_, stream| stall(stream));
    project.sh(&format!(
        "sed -i s/--offload-new-driver/--no-offload-new-driver/ link
         {HIP} --no-offload-new-driver --offload-arch=gfx90a,gfx942 -c k.hip"
    ));
    assert_one_note(&link_on_new_machine(&project, &impatient(&silent)), "is slow");
    assert_one_note(&link_on_new_machine(&project, "FATLINK_CACHE_URL=cache"), "is not used");
    let log = link_on_new_machine(&project, "FATLINK_EXPLAIN=1");
    assert!(log.lines().last().unwrap().contains(": linked whole, "), "{log}");

    assert_mentions(&link_on_new_machine(&project, "FATLINK_OFFLOAD=gfx90a"), &["links for gfx942 whatever --offload"]);

    project.write("token", "SECRET");
    project.sh(&format!("FATLINK_REPRODUCE=link.tar {LINK} -Xlinker --fatlink-cache-token-file -Xlinker token"));
    assert!(!project.sh("tar -tf link.tar").contains("token"));
}

#[test]
fn a_download_that_outlasts_the_timeout_overtakes_its_job() {
    let project = hip_project("gfx90a");
    before_device_linker(&project, "[ ! -e TOP/endless ] || { touch TOP/started; sleep 600; }");
    let nginx = Nginx::start(&project);
    link_on_new_machine(&project, &uploading_to(&nginx));
    let expected = project.read("out.so");

    project.write("endless", "");
    let (served, started) = (project.path("served/fatlink"), project.path("started"));
    let late = MockServer::start(move |request, stream| {
        wait_until("the job has started", || started.exists());
        respond(stream, "200 OK", &fs::read(served.join(&request.path[1..]))?)
    });
    link_on_new_machine(&project, &format!("FATLINK_CACHE_URL={} FATLINK_CACHE_TIMEOUT=0.1", late.url));
    assert!(project.read("out.so") == expected);
    assert_eq!(["remote_hits", "misses"].map(|name| statistic(&project, name)), [1, 0]);
    project.assert_no_temporaries();
}

#[test]
fn a_local_hit_is_uploaded_until_the_server_has_taken_it() {
    let project = hip_project("gfx90a");
    let nginx = Nginx::start(&project);
    let uploading = format!("{PATIENT} {}", uploading_to(&nginx));
    project.sh(LINK);
    let refused = project.ok(&format!("{uploading} FATLINK_CACHE_TOKEN={} {LINK}", Nginx::READ_TOKEN));
    assert_one_note(&refused.stderr, "an upload with 401");
    project.sh(&format!("{uploading} {LINK}; {uploading} {LINK}"));
    assert_eq!(project.sh("grep -c PUT access.log; ls served/fatlink | wc -l"), "2\n1");
}

#[test]
fn a_misspelled_option_shows_no_password() {
    let project = hip_project("gfx90a");
    let url = "http://me:SECRET@127.0.0.1:1";
    let for_one_triple = format!("{LINK} -Xoffload-linker-amdgcn-amd-amdhsa --fatlink-cache-url={url}");
    for command in [
        format!("echo '--cache-url = {url}' >options; FATLINK_OFFLOAD_OPTIONS=options {LINK}"),
        format!("echo 'FATLINK_CACHE_URL={url}' >options; FATLINK_OFFLOAD_OPTIONS=options {LINK}"),
        format!("$FATLINK link --cache-upload {url} -- k.o"),
        format!("$FATLINK dlink --cache-url={url} k.o"),
        format!("{LINK} -Wl,--cache-url={url}"),
        for_one_triple.clone(),
    ] {
        let message = project.fails(&format!("export FATLINK_VERBOSE=1; {command}"));
        assert!(!message.contains("SECRET"), "{message}");
    }
    assert_mentions(&project.fails(&for_one_triple), &["cannot be given for one triple", "with -Xoffload-linker,"]);
}

#[test]
fn a_secret_goes_to_the_named_server_and_nowhere_else() {
    let project = hip_project("gfx90a");
    let elsewhere = MockServer::start(|_, stream| respond(stream, "401 SECRET", b"SECRET"));
    let redirect = format!("307 Temporary Redirect\r\nLocation: {}/entry", elsewhere.url);
    let named = MockServer::start(move |_, stream| respond(stream, &redirect, b""));
    let with_password = named.url.replace("://", "://me:SECRET@");
    project.write("token", "\u{feff}SECRET\r\n\r\n");
    project.write("options", format!("--cache-url '{with_password}/?key=SECRET' --cache-upload"));

    for (settings, authorization) in [
        (format!("FATLINK_CACHE_URL={} FATLINK_CACHE_TOKEN=SECRET", named.url), "Bearer SECRET"),
        (format!("FATLINK_CACHE_URL={} FATLINK_CACHE_TOKEN_FILE=token", named.url), "Bearer SECRET"),
        ("FATLINK_OFFLOAD_OPTIONS=options".to_owned(), "Basic bWU6U0VDUkVU"),
    ] {
        let reports = "FATLINK_VERBOSE=1 FATLINK_EXPLAIN=1 FATLINK_TRACE=trace.json FATLINK_REPRODUCE=link.tar";
        let log = link_on_new_machine(&project, &format!("{settings} FATLINK_CACHE_UPLOAD=1 {reports}"));
        assert_one_note(&log, "401 Unauthorized");
        assert!(!log.contains("SECRET"), "{log}");
        assert_eq!(project.run("grep -rl SECRET cache trace.json link.tar out.so").status, Some(1));
        let upload = named.requests().pop().unwrap();
        assert_eq!((&*upload.method, upload.authorization.as_deref()), ("PUT", Some(authorization)));
    }
    let redirected = elsewhere.requests();
    assert_eq!(redirected.len(), 3);
    assert!(redirected.iter().all(|it| it.method == "GET" && it.authorization.is_none()), "{redirected:?}");
}
