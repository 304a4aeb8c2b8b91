use mcp_proto::store::RouteRules;

use super::rig::*;

/// The status, and the target that the backend saw.
async fn ask(rig: &Rig, target: &str) -> String {
    let answer = rig.visitor().raw(&format!("GET {target} HTTP/1.0\r\nHost: {NAME}\r\n\r\n")).await;
    let field = |name| answer.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    format!("{} {}{}", &answer[9..12], field("site: "), field("target:")).trim().into()
}

#[tokio::test]
async fn the_longest_path_wins_by_whole_segments() {
    let (rig, [site, api]) = (Rig::start(), [Site::plain("site").await, Site::plain("api").await]);
    let to_api = |path, strip_path| {
        ruled(rig.l7(NAME, &[api.address]), path, RouteRules { strip_path, ..Default::default() })
    };
    let routes = vec![to_api("/api", true), rig.l7(NAME, &[site.address]), to_api("/api/v2", false)];
    rig.serve(routes.clone()).await;
    for (target, wanted) in [
        ("/apiary", "200 site /apiary"),
        ("/api", "200 api /"),
        ("/api?a=/../b", "200 api /?a=/../b"),
        ("/api/a%2Fb/%C3%A9/", "200 api /a%2Fb/%C3%A9/"),
        ("/api/v2/a", "200 api /api/v2/a"),
        ("/api/../a//b/.", "200 site /a/b/"),
        ("/100%", "200 site /100%"),
    ] {
        assert_eq!(ask(&rig, target).await, wanted, "{target}");
    }
    assert_eq!(rig.visitor().http(H2).await.get("/api/a").await.saw("x-forwarded-prefix"), ["/api"]);
    rig.serve(routes[..1].into()).await;
    assert_eq!(ask(&rig, "/other").await, "404");
}

#[tokio::test]
async fn no_spelling_of_a_path_gets_round_its_rules() {
    let (rig, site) = (Rig::start(), Site::plain("site").await);
    let closed = RouteRules { allow: vec!["192.0.2.1".into()], ..RouteRules::default() };
    rig.serve(vec![rig.l7(NAME, &[site.address]), ruled(rig.l7(NAME, &[site.address]), "/admin", closed)])
        .await;
    let denied = "/admin /admin/ //admin /./admin /a/../admin /../admin /%61dmin/a /a/%2e%2E/admin /admin?a /a//../admin";
    let refused = "/ADMIN /admin%2Fa /%2Fadmin /a%2F..%2Fadmin /admin%2F..%2Fa /admin;a=b /;/admin /a/..;/admin /admin\\a \
        /a\\..\\admin /%2561dmin /%%361dmin /admin%00 /admin%20 /admin%3Fa /;a%2Fb/admin /;a%5Cb/admin /%3Ba%252Fb/admin /a/%252e%252e/admin";
    for (targets, status) in [(denied, "403"), (refused, "400")] {
        for target in targets.split_whitespace() {
            assert_eq!(ask(&rig, target).await, status, "{target}");
        }
    }
    assert_eq!(ask(&rig, &format!("https://{NAME}/a/../admin")).await, "403");
    assert_eq!(site.requests(), 0);
}

#[tokio::test]
async fn a_route_whose_rules_make_no_sense_lets_nobody_in_and_holds_up_no_other() {
    let (rig, site) = (Rig::start(), Site::plain("site").await);
    let broken = RouteRules { htpasswd: Some(Vec::new()), ..RouteRules::default() };
    let routes = vec![ruled(rig.l7(NAME, &[site.address]), "/admin", broken), rig.l7(NAME, &[site.address])];
    assert!(rig.serve(routes).await.error.contains("no user"));
    assert_eq!([ask(&rig, "/admin/a").await, ask(&rig, "/a").await], ["502", "200 site /a"]);
}

#[tokio::test]
async fn a_wildcard_serves_one_label_across_both_hops_and_no_name_that_has_its_own_route() {
    const ANY: &str = "*.example.test";
    let (edge, worker, edges) = (Rig::start(), Rig::start(), Authority::root("Edges"));
    let [any, own] = [Site::plain("any").await, Site::plain("own").await];
    let listening =
        listener(worker.address, vec![worker.l7(ANY, &[any.address]), worker.l7(OTHER, &[own.address])]);
    worker
        .set(table(vec![mcp_proto::store::Listener { edge_ca_pem: edges.root_pem.clone(), ..listening }]))
        .await;
    edge.front_for(ANY, &edges, &[&worker]).await;

    let mut http = edge.visitor().http(H2).await;
    for host in [NAME, "shop.example.test"] {
        assert_eq!(http.fetch(http.to(host, "/")).await.saw("host"), [host]);
    }
    for host in [OTHER, "a.b.example.test", "example.test"] {
        assert_eq!(http.fetch(http.to(host, "/")).await.status, 421, "{host}");
    }
    assert_eq!(own.requests(), 0);
}

#[tokio::test]
async fn a_request_that_was_held_meets_the_paths_and_rules_that_come_with_its_backend() {
    let (rig, site) = (Rig::start(), Site::plain("site").await);
    let (open, stripping) =
        (rig.l7(NAME, &[site.address]), RouteRules { strip_path: true, ..RouteRules::default() });
    let closed = RouteRules { allow: vec!["192.0.2.1".into()], ..RouteRules::default() };
    let once = RouteRules { rate_limit: "1/h".into(), ..stripping.clone() };
    let on = |path, rules: &RouteRules| ruled(open.clone(), path, rules.clone());
    for (before, after, wanted) in [
        (open.clone(), vec![on("", &closed)], "403"),
        (open.clone(), vec![open.clone(), on("/a", &closed)], "403"),
        (on("/a", &RouteRules::default()), vec![on("/a", &stripping)], "200 site /a/b"),
        (on("/a", &stripping), vec![on("/a", &RouteRules::default())], "200 site /a/a/b"),
        (on("/a", &once), vec![on("/a", &once)], "200 site /a/b"),
    ] {
        let served = rig.serve(vec![held(&before, 60)]).await.served;
        let replacing = async {
            rig.has_served(served + 1).await;
            rig.serve(after).await;
        };
        assert_eq!(tokio::join!(ask(&rig, "/a/a/b"), replacing).0, wanted);
    }
}
