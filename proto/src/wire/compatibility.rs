//! Holds `mcp.v1` and `mcp.store.v1` to what has been released. The baseline has a line for each thing that a
//! client or a stored message may depend on, so any change but an addition takes a line away.

use std::{collections::BTreeSet, env, fs, path::Path};

use prost::Message;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
    MethodDescriptorProto,
    field_descriptor_proto::{Label, Type},
};

const PACKAGES: [&str; 2] = ["mcp.v1", "mcp.store.v1"];
const RECORD: &str = "MCP_RECORD=1 cargo test -p mcp-proto compatibility";

type Promises = BTreeSet<String>;

fn files() -> Vec<FileDescriptorProto> {
    FileDescriptorSet::decode(crate::ALL_DESCRIPTORS).unwrap().file
}

fn promises(files: &[FileDescriptorProto]) -> Promises {
    let mut lines = Promises::new();
    for file in files.iter().filter(|file| PACKAGES.contains(&file.package())) {
        for service in &file.service {
            let name = format!("{}.{}", file.package(), service.name());
            lines.insert(format!("{name} service"));
            let side = |streams, of: &str| format!("({}{})", if streams { "stream " } else { "" }, &of[1..]);
            lines.extend(service.method.iter().map(|method| {
                let request = side(method.client_streaming(), method.input_type());
                let reply = side(method.server_streaming(), method.output_type());
                format!("{name} {}{request} returns {reply}", method.name())
            }));
        }
        add_types(&mut lines, file.package(), &file.message_type, &file.enum_type);
    }
    lines
}

fn add_types(lines: &mut Promises, scope: &str, messages: &[DescriptorProto], enums: &[EnumDescriptorProto]) {
    for choice in enums {
        let name = format!("{scope}.{}", choice.name());
        lines.extend(choice.value.iter().map(|it| format!("{name} {:3} {}", it.number(), it.name())));
    }
    for message in messages.iter().filter(|message| !is_map_entry(message)) {
        let name = format!("{scope}.{}", message.name());
        lines.insert(format!("{name} message"));
        for field in &message.field {
            lines.insert(format!("{name} {:3} {}: {}", field.number(), field.name(), shape(field, message)));
        }
        add_types(lines, &name, &message.nested_type, &message.enum_type);
    }
}

fn is_map_entry(message: &DescriptorProto) -> bool {
    message.options.as_ref().is_some_and(|options| options.map_entry())
}

fn shape(field: &FieldDescriptorProto, parent: &DescriptorProto) -> String {
    let mut entries = parent.nested_type.iter().filter(|nested| is_map_entry(nested));
    if let Some(entry) = entries.find(|entry| field.type_name().rsplit('.').next() == Some(entry.name())) {
        return format!("map<{}, {}>", shape(&entry.field[0], entry), shape(&entry.field[1], entry));
    }
    let kind = match field.r#type() {
        Type::Message => field.type_name()[1..].to_owned(),
        Type::Enum => format!("enum {}", &field.type_name()[1..]),
        scalar => scalar.as_str_name().trim_start_matches("TYPE_").to_lowercase(),
    };
    match field.oneof_index {
        _ if field.label() == Label::Repeated => format!("repeated {kind}"),
        _ if field.proto3_optional() => format!("optional {kind}"),
        Some(index) => format!("{kind} in oneof {}", parent.oneof_decl[index as usize].name()),
        None => kind,
    }
}

fn only_in(these: &Promises, not: &Promises) -> String {
    these.difference(not).map(|line| format!("{line}\n")).collect()
}

#[test]
fn the_protocol_has_only_gained_since_its_baseline() {
    let file = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("baseline.txt");
    let text = fs::read_to_string(&file).unwrap();
    let recorded = text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
    let present = promises(&files());

    let broken = only_in(&recorded, &present);
    assert!(
        broken.is_empty(),
        "clients or stored data rely on these; put them back and add beside them:\n{broken}"
    );
    if env::var_os("MCP_RECORD").is_some() {
        let heading =
            format!("# What clients and stored data rely on. Lines are only ever added, by:\n# {RECORD}\n");
        return fs::write(file, heading + &only_in(&present, &Promises::new())).unwrap();
    }
    let added = only_in(&present, &recorded);
    assert!(added.is_empty(), "these are new, and harm no one; record them with `{RECORD}`:\n{added}");
}

#[test]
fn each_kind_of_break_is_caught_and_no_addition_is() {
    type Edit = fn(&mut FileDescriptorProto);
    fn message<'a>(file: &'a mut FileDescriptorProto, name: &str) -> &'a mut DescriptorProto {
        file.message_type.iter_mut().find(|message| message.name() == name).unwrap()
    }
    fn field(file: &mut FileDescriptorProto, index: usize) -> &mut FieldDescriptorProto {
        &mut message(file, "Assignment").field[index]
    }
    let (master, store, status) = ("mcp/v1/master.proto", "mcp/store/v1/store.proto", "mcp/v1/status.proto");
    let lost = |name: &str, edit: Edit| {
        let mut edited = files();
        edit(edited.iter_mut().find(|file| file.name() == name).unwrap());
        only_in(&promises(&files()), &promises(&edited))
    };

    let breaks: [(&str, &str, Edit); 22] = [
        (master, "McpMasterService service", |it| it.package = Some("mcp.v2".into())),
        (master, "McpMasterService service", |it| it.service[0].name = Some("Other".into())),
        (master, " returns ", |it| drop(it.service[0].method.pop())),
        (master, " returns ", |it| it.service[0].method[0].name = Some("Other".into())),
        (master, " returns ", |it| it.service[0].method[0].input_type = Some(".mcp.v1.Step".into())),
        (master, " returns ", |it| it.service[0].method[0].output_type = Some(".mcp.v1.Step".into())),
        (master, " returns ", |it| {
            it.service[0].method.iter_mut().for_each(|it| it.client_streaming = Some(true))
        }),
        (master, " returns (stream", |it| {
            it.service[0].method.iter_mut().for_each(|it| it.server_streaming = None)
        }),
        (store, "Assignment message", |it| message(it, "Assignment").name = Some("Other".into())),
        (store, "1 service: string", |it| drop(message(it, "Assignment").field.remove(0))),
        (store, "1 service: string", |it| field(it, 0).number = Some(99)),
        (store, "1 service: string", |it| field(it, 0).name = Some("other".into())),
        (store, "1 service: string", |it| field(it, 0).set_type(Type::Bytes)),
        (store, "1 service: string", |it| field(it, 0).set_label(Label::Repeated)),
        (store, "1 service: string", |it| field(it, 0).proto3_optional = Some(true)),
        (store, "1 service: string", |it| {
            message(it, "Assignment").oneof_decl.push(Default::default());
            field(it, 0).oneof_index = Some(0);
        }),
        (store, "spec: mcp.v1.ServiceSpec", |it| field(it, 3).type_name = Some(".mcp.v1.Step".into())),
        (store, "stopped: repeated string", |it| field(it, 4).set_label(Label::Optional)),
        (store, "images: map<string, ", |it| {
            message(it, "Assignment").nested_type[0].field[0].set_type(Type::Int32)
        }),
        (status, "1 COMPONENT_STATE_STARTING", |it| drop(it.enum_type[0].value.remove(1))),
        (status, "1 COMPONENT_STATE_STARTING", |it| it.enum_type[0].value[1].number = Some(99)),
        (status, "1 COMPONENT_STATE_STARTING", |it| it.enum_type[0].value[1].name = Some("OTHER".into())),
    ];
    for (row, (file, named, edit)) in breaks.into_iter().enumerate() {
        assert!(lost(file, edit).contains(named), "break {row} was not caught");
    }

    let harmless: [(&str, Edit); 4] = [
        (master, |it| {
            let like = it.service[0].method[0].clone();
            it.service[0].method.insert(0, MethodDescriptorProto { name: Some("Other".into()), ..like });
        }),
        (store, |it| message(it, "Assignment").field.insert(0, Default::default())),
        (store, |it| it.message_type.insert(0, Default::default())),
        (status, |it| it.enum_type[0].value.insert(1, Default::default())),
    ];
    harmless.into_iter().for_each(|(file, edit)| assert_eq!(lost(file, edit), ""));
}
