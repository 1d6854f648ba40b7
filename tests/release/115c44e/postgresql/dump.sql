--
-- PostgreSQL database dump
--

\restrict cJGbylyb95BeVJOV30ioNVascshTxB7Ak7DD9WgNwvhbs9zUBQodrWbRhp3rOQj

-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: alembic_version; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);


--
-- Name: allowances; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.allowances (
    tenant character varying NOT NULL,
    requests double precision NOT NULL,
    tokens double precision NOT NULL,
    "time" double precision NOT NULL
);


--
-- Name: claims; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.claims (
    replica character varying NOT NULL,
    holder character varying NOT NULL,
    expires double precision NOT NULL
);


--
-- Name: gateways; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.gateways (
    name character varying NOT NULL,
    seen double precision NOT NULL,
    models json NOT NULL
);


--
-- Name: incidents; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.incidents (
    id character varying NOT NULL,
    model character varying NOT NULL,
    opened double precision NOT NULL,
    closed double precision,
    details json NOT NULL
);


--
-- Name: keys; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.keys (
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    digest bytea NOT NULL,
    created bigint NOT NULL,
    revoked bigint
);


--
-- Name: ledger; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.ledger (
    number bigint NOT NULL,
    time_ms bigint NOT NULL,
    kind character varying NOT NULL,
    details text NOT NULL,
    hash character varying NOT NULL,
    signature character varying
);


--
-- Name: models; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.models (
    name character varying NOT NULL,
    preferred character varying NOT NULL,
    quarantined json DEFAULT '{}'::json NOT NULL,
    epoch integer DEFAULT 0 NOT NULL,
    retest character varying
);


--
-- Name: pools; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.pools (
    model character varying NOT NULL,
    reservable_pages integer NOT NULL
);


--
-- Name: revision; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.revision (
    number bigint NOT NULL
);


--
-- Name: running; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.running (
    tenant character varying NOT NULL,
    gateway character varying NOT NULL,
    requests integer NOT NULL
);


--
-- Name: tenants; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.tenants (
    name character varying NOT NULL,
    created bigint NOT NULL,
    cache_secret bytea NOT NULL,
    cache_reserve bigint NOT NULL,
    models json,
    contact character varying,
    cache character varying DEFAULT 'tenant'::character varying NOT NULL,
    requests_per_minute bigint,
    tokens_per_minute bigint,
    concurrency bigint
);


--
-- Name: usage; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.usage (
    day character varying NOT NULL,
    tenant character varying NOT NULL,
    model character varying NOT NULL,
    requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL
);


--
-- Data for Name: alembic_version; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.alembic_version VALUES ('0004');


--
-- Data for Name: allowances; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.allowances VALUES ('acme', 0.8145899772644043, 146.18849658966064, 1798288315.878097);


--
-- Data for Name: claims; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: gateways; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: incidents; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.incidents VALUES ('20261226-ff3521', '@acme/leaky', 1798288319.3872716, NULL, '{"role": "primary", "runtime": "sglang", "replica": "http://127.0.0.1:46525", "gateway": "vm:36297", "detector": "partition", "summary": "One domain hit another''s cache.", "evidence": [{"kind": "counts", "summary": "One domain hit another''s cache.", "canary": null, "reply_sha256": null, "p_value": null}], "since": 0}');


--
-- Data for Name: keys; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.keys VALUES ('key_e694d597bd17', 'acme', '\x7c10a0f101cc693a2208d36a30eeb7dbf16e551978f01f9324e1d15d69ebb929', 1798288308, NULL);
INSERT INTO public.keys VALUES ('key_b8239ecebd1d', 'globex', '\xc4c7e0a926fc910ba5d4c813db2954fe39e0c512d1eabed9f92b52d8fead55b5', 1798288308, NULL);
INSERT INTO public.keys VALUES ('key_8296e64e58f3', 'acme', '\x1e092d0ad93e56da7c8339fe0c4507773f089f7f9911cd355fc4418caf11b819', 1798288314, 1798288315);


--
-- Data for Name: ledger; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.ledger VALUES (1, 1798288308384, 'admin', '{"action":"tenant add","tenant":"acme"}', '995e27524afee6517f445c4e7126714a02dbaae36a255eee3e4a565ed40fe6f3', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:2cd7e2bcde9ae10769267ded2605cdfbb52031259b5659abf5fbf8d8ccca8e0f23e05372856da95abba67903c534486d69fccd345914b5a3cb3a703b86b32002');
INSERT INTO public.ledger VALUES (2, 1798288308396, 'admin', '{"action":"tenant add","tenant":"globex"}', '47cdcf63dd728fc16cd0df28528374562b690d1ee223add080aabc851b12f489', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:c944c8a792aa1d5d2ca3e51b976434720c583066adb4a10fcd77b2045e3ff7b0d897f8eb639d34f6ad846b1a0217f6ca123039ceeec2c756ac97c102f0201b0e');
INSERT INTO public.ledger VALUES (3, 1798288308402, 'admin', '{"action":"tenant add","tenant":"gone"}', '15d8df0593c3ec44ae7df1731035f3de41ba788f0e7cb8e04d12c1c42b01e2dd', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:683c9b4e15771be3e2a5ec87ad5343b5442a21f8afe07b9de552fe1597fb03ea9133f60c9eb16b16b7b087dc27e81ea18834102142dfe56535067b3ec441bb0d');
INSERT INTO public.ledger VALUES (4, 1798288311190, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '526e6f9e11a42bb7cf41180bd479a0d30e0b5a3c3471192d2fb9383e196fe712', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:2d660a051a65c3daf41c131511b7d75c9920243d3b1e38a12ea8ca643a245fbd67a19ecedd48bf57099611ff28a64202841a0db73b5d33e0d5e2ae57e8317b07');
INSERT INTO public.ledger VALUES (5, 1798288311624, 'admin', '{"action":"tenant set","tenant":"acme","changed":["cache_reserve","contact","requests_per_minute","tokens_per_minute","concurrency"]}', '6ed195e279724ef87bd3fefdb1e42ae0d1b9ce7f262add19edab26b7b0778231', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:48f07745bd75fdf452446027ca621a61ae17c49645bc5918c75a196247af5b91358a61d1a8f7dddd815fc0e3f8893633e695d6473666e801d68d51e47db3320b');
INSERT INTO public.ledger VALUES (6, 1798288311719, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'f2f110a0564348197f29b1945e80fda4ea14e5409ccb7d2d4c3502b20168e54f', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:4ac017c0b5d657c96773cc2ccece8aa5220a8abe9e180e944c6718302a28c333a63e2e0b769e71a030855ef52a78591c31ba163595923362051841dc2eae7102');
INSERT INTO public.ledger VALUES (7, 1798288311971, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '0ee1a3f6ba3c56314c4a9328ddf9e247df15eabedea81fbf320c523b7e9e042c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:98f2e2d8d4758257c3dd64934571d0d9e900ae6fa554f9681918452f9bed3d3268f6f93ada9a995d0e46b66fd4532db56060f47c4c4e3f4b0ee90fd59fddf202');
INSERT INTO public.ledger VALUES (8, 1798288312216, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'a626d237e3da8436233ec6bc32b2827bfe6ff96d2cd9f0fa3d6185c0e349b78f', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:ba88b6231705ca55097243dce0ce7242805e7623e60d3c543576471c30b69118f4674ff13b7bbb8e238d7b7e46941c21fcad23deb8ee50fdf4222d85cb0bf004');
INSERT INTO public.ledger VALUES (9, 1798288312360, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"no_leak_found"}', 'c45fe7d989fadcfea95e52865f68bb63bf162777d3bac9601e92ee79f55cf410', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:3c663365746d5b7d6a36177fa90fab5f76505626403fd7353b229c384118969da2141095b1f055354f533f6ea58eb18d1b09da6f6c1b79c7493cf54c5e18a20d');
INSERT INTO public.ledger VALUES (10, 1798288312570, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '39a92fa0c12cdf101518c345130cbfdfbe1f8e8a65926e30c2dbcbd05656cac7', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:ae0c072352e7259d0714ebbbb34230c8d908cdc266f84fb0c24228fcdf3032305849c5562a9d2e5191c0b549c93f5a975231b4f1cc9fccb6afdd0c4925674000');
INSERT INTO public.ledger VALUES (11, 1798288312831, 'admin', '{"action":"tenant set","tenant":"globex","changed":["cache","models"]}', 'bd9e0604174fc35bd4998deaddfd655901ccc1929170c081cdf87228b0d8b8e0', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:eb5192f7f3b0bc7d6916880e3f6ef3382794291d336a353db85c5ed92ed5eefb454bf9b53b32049ccc527bc9c7a004f9e886cef07e4f6ebc735f0af203eb8804');
INSERT INTO public.ledger VALUES (12, 1798288312812, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '0d2d96082b3168005ae2b8da7c1329ed53c7ef0b3cd90aed1d8d845dceb58b85', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:d95d255ef87d0bcfeb08c09a3bbd6c1353e592ca791ce62aed26ae069a4867bc960781e5ed3e7f60b3e66b9729e54637bcf48a075fd7cc391a97e80a6b65e70a');
INSERT INTO public.ledger VALUES (13, 1798288313039, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'f56cd461e60e756dff65a0d0584f4aee33f3bbdf8b4f322c911e80b40bcb61cf', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:45cbc9025a20c70d5dcf54be13ee84102783d4ba7027c0ed3cd334fa6799d1179774a393bab3a993f09aeca48fabeaba35b0ddce2a3a21298a2c8bca710e760a');
INSERT INTO public.ledger VALUES (14, 1798288313324, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'f7d0ca0dc0f8909ce0e5b32ff24ee04f3e627c2480b592600b80654a2d931b56', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:f8a39b2690121974ae367c3a9746c13d7749ef2f70fc2d04963891b4fce16bc48a185168a290556602dff571e8379d72e8cb281979cc59c258980c29114d7906');
INSERT INTO public.ledger VALUES (15, 1798288313833, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"no_leak_found"}', '931f4351b1a3bcf4b5020391bfa76fc49da5aab2b871f8412b673031e1a4e24c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:52bf0a19d17cc1b10fa558d9c242d221b946221586ce3d02ed1b88c6c3538014a4ea83af22273bd6cf937389caab515ed544fa8346929b09a7e7a46e5a5e1f02');
INSERT INTO public.ledger VALUES (16, 1798288314056, 'admin', '{"action":"key add","tenant":"acme"}', '0eb50bc7327acac6659d3a4bd7c7ffec9d70cfae2b59425cf0208ca1eedf3659', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:f44aca75a2eaeda2f12e0a8cedbe16caa010239648f5a1c25faba7bf56071c45f311b2bb1fc78939f0727b2b5aa20038e089fb7cac89c4e8f4ad74961950a70d');
INSERT INTO public.ledger VALUES (17, 1798288314715, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"no_leak_found"}', '18b4617085970138c1fe03b4568e0903d92dd89d3e9ffc477e0189f1d9082b0c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:62e3b53c4daed464f599b3f32685f0445884b8e859fc03ffd7cfc1dbec1bf60a2d9507207b9e0616e93e0895dc5c9a59cd60c6de094510c834e51148f6f0e501');
INSERT INTO public.ledger VALUES (18, 1798288314884, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '175af5977ae511acee528c52fe925681b5de8e5c76a5d481315e6760601129b0', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:0212487ba3ccce3266ff3e68234471e0b34a3982c89399a798a288fbf28d2fe0314fc6d0a160fee49c6ab8a0f140dc29274e64984d9aa4a26f92dded2cf2800f');
INSERT INTO public.ledger VALUES (19, 1798288315101, 'admin', '{"action":"key revoke","tenant":"acme","key_id":"key_8296e64e58f3"}', '77e5019eba963165433d0fd282b90fa3ea03fdc622a12fe13d94cb5b66ab845c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:d580e0b28b825a103a1c89d6514e8376d52e9ddd5ffeefba922765cb4bb877626679439f9c1b8d01f7cd6461a1b5d2af9087885b26d90ca21390737b6089fe0a');
INSERT INTO public.ledger VALUES (20, 1798288315368, 'request', '{"id":"chatcmpl-a2f4e2b38baff328bf59d4ad0787ba46","tenant":"acme","model":"@acme/sound","role":"primary","gateway":"vm:36297"}', 'f6015ea8edd40b47721a660a2a24206683ad9989418c129bee8beeee2239f893', NULL);
INSERT INTO public.ledger VALUES (21, 1798288315293, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '37bd67e37814dd03b2105fa9204d4cfd4b9eab2a0beeea3da7cfdfd2b91ee8a3', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:23ec36647bb78b7c5717e1646793dc7c455c056aa571bf3776aef8075173b685c174d715aa533358f932332d16d0d2ae0e00d29b61e7ec79662ea8e114bfeb0e');
INSERT INTO public.ledger VALUES (22, 1798288315439, 'request', '{"id":"chatcmpl-cec63fbef50e5a522af9924389813b18","tenant":"acme","model":"@acme/leaky","role":"primary","gateway":"vm:36297"}', '321073a16893b2e6149399433ff0ac5afd301be07f400c50b3c90a82fcc4b778', NULL);
INSERT INTO public.ledger VALUES (23, 1798288315391, 'response', '{"id":"chatcmpl-a2f4e2b38baff328bf59d4ad0787ba46","outcome":"finished","replicas":[],"prompt_tokens":160,"completion_tokens":2}', 'e361324fb28c045105706421e58fbe396bb7a774beaa6caf91b53beabff9422e', NULL);
INSERT INTO public.ledger VALUES (24, 1798288315406, 'replay', '{"id":"chatcmpl-a2f4e2b38baff328bf59d4ad0787ba46","outcome":"matched"}', '9d2f2550ef514be611821bfed86ae21e3cc34fe9b5874e70627ed478f2f3be8d', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:863d52c4a43da41f9bae898bea83abb253c955179ddb8474c422ef0df01cf87fd2df737b1a54534b065c45f4dfee0a6d2144737b9c73557a89083ee40302f901');
INSERT INTO public.ledger VALUES (25, 1798288315512, 'request', '{"id":"chatcmpl-0aa77d664277090ac96fafe0a9d5c24a","tenant":"globex","model":"@acme/sound","role":"primary","gateway":"vm:36297"}', '1d17f1ddad6b24145ea3f89aad548ecad0f99ebb97fbaeb9a5119ec1acfdfaf5', NULL);
INSERT INTO public.ledger VALUES (26, 1798288315470, 'response', '{"id":"chatcmpl-cec63fbef50e5a522af9924389813b18","outcome":"finished","replicas":["http://127.0.0.1:46525"],"prompt_tokens":160,"completion_tokens":2}', 'cfbe007012e11baf4abd11fd267c2ef20600a52288493287c2b1731d488f8f6e', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:568bfa806638d968aa2bb1ff27da13b687e4579055957f811ea7eeb98138c25192bb7631cb73156a407858e3e6b4ad964a0b46171a29f326638ea004a755080a');
INSERT INTO public.ledger VALUES (33, 1798288315681, 'request', '{"id":"chatcmpl-279b7394f83c7be3c40f86e3d179562f","tenant":"gone","model":"@acme/leaky","role":"primary","gateway":"vm:36297"}', 'dcbe016da268ce7ee730c9823ea08eb6b5d9718525a490c8dd3f6ad197cfdad3', NULL);
INSERT INTO public.ledger VALUES (34, 1798288315623, 'response', '{"id":"chatcmpl-b532249ea97cb8244d9ca4b6c7c5b521","outcome":"finished","replicas":[],"prompt_tokens":160,"completion_tokens":2}', '0977b83ba4ee5740051a2e9954d946ef7ea90bff8916839b15c4081cd4645117', NULL);
INSERT INTO public.ledger VALUES (35, 1798288315649, 'replay', '{"id":"chatcmpl-b532249ea97cb8244d9ca4b6c7c5b521","outcome":"matched"}', 'e452376f8b6419ca36423721f4c0ca72258e753bc0263de7779defb95447384d', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:5a612a54fca320b219b2733b58e5ef631a8abbc5dbcb289e53bd8718c60250fb130458fbf736d372beafa4343da5260dd859d00a4dbd23e2bc58ecb37c726a09');
INSERT INTO public.ledger VALUES (38, 1798288315843, 'request', '{"id":"chatcmpl-d4299cdb70357228679b01a492233005","tenant":"acme","model":"@acme/leaky","role":"primary","gateway":"vm:36297"}', '64627633ba7bd2462f146d3be550070acaca5472be5f36744375c78ae63be95e', NULL);
INSERT INTO public.ledger VALUES (39, 1798288315780, 'response', '{"id":"chatcmpl-1ab01b0393d4dd0e6130e5bc84276310","outcome":"finished","replicas":[],"prompt_tokens":160,"completion_tokens":2}', '9d6e0cbf70a20cf9a0902f353bcaf78b2f7376ac76862b7d266d350383f38859', NULL);
INSERT INTO public.ledger VALUES (40, 1798288315832, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'c0e31196c1e1f33040e20fec021df88a2b3278729bc409433f17e8db47f3a5ff', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:712475924cd73b4b34f597bce6adf7b7a984b1322f070431f1be9f82b4bb8d9750c26ee7520622be73ae1863ce1f6d4f17a22fe87bdd9fc7d4619f760482a20d');
INSERT INTO public.ledger VALUES (41, 1798288315939, 'request', '{"id":"chatcmpl-dd42f16b9089d621c6f602f41816368a","tenant":"acme","model":null,"role":null,"gateway":"vm:36297"}', 'd4a3e6b4fc483cf6dbfbded12ce21f9152116c28aecf9baf2d57987cccb0de1b', NULL);
INSERT INTO public.ledger VALUES (42, 1798288315869, 'replay', '{"id":"chatcmpl-1ab01b0393d4dd0e6130e5bc84276310","outcome":"matched"}', '9a4931f94a5ec9d87fc09404d09b3ac3c20d8018832022a03c7b0840fb926dd9', NULL);
INSERT INTO public.ledger VALUES (43, 1798288315887, 'response', '{"id":"chatcmpl-d4299cdb70357228679b01a492233005","outcome":"finished","replicas":["http://127.0.0.1:46525"],"prompt_tokens":160,"completion_tokens":2}', '287b8b67ba938b53576b45bf802874f443149af2b0759432574273e915e00343', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:26399c26a10de8a83dfa49534cf1b31e3b75c8144e2c3752fea8c6dd5424d5ca9ebcdf531bf5463469a1573219c9d2dca90e43773007a6a701ef09083c2dc702');
INSERT INTO public.ledger VALUES (44, 1798288316021, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"no_leak_found"}', '53cd8692e53d503e8151a37cc22e6e09762ea3e176bd985da0c9b13b8a60ba70', NULL);
INSERT INTO public.ledger VALUES (45, 1798288316121, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '6d1fc4a051f7e2fd8ed998837aed1d4f20d35c2ef552e4fff5f85b0a81196074', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:8fabeeb863c2b8870386de99d7765aa032d7e95bf87a53414de918247b45b565189377043a7c24f387fd2b39684d0aec0772695962b422ad9f6e975ac766500c');
INSERT INTO public.ledger VALUES (46, 1798288316401, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"shared-cache","verdict":"no_leak_found"}', '3b556fb442103a932d47a1b9708d6a974e55156ab9fba70a68157e4a3f7bc888', NULL);
INSERT INTO public.ledger VALUES (47, 1798288316485, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '10a6590b7f1dcd2e234846e0ae613f5838dd492b50818a8d5002d52624831d0e', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:524adb52b24edd9b0af28df6b813b01a9c338fdd46cedb2ba5ea8e26e9dcc0e8877e09fe66cba414b171206c35d867ce5c55d0a8afd4f47615861c14c70ce00e');
INSERT INTO public.ledger VALUES (48, 1798288316645, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '65dacc9571063561c2ad5d74fd64438a956958004e79143373cd92ff97647e12', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:03ecfad1de54a744e3f7130e254e19ae6a50ad321ca6c766259ccaf77bde125adc3a6e4cd2cc0003fc43c111f9be428c080aa045e4bbd4826727eb2b176d7208');
INSERT INTO public.ledger VALUES (52, 1798288317189, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"errors","verdict":"no_leak_found"}', 'de75c123ee41ce89a1002b247b8f8dc74ffeea780c89f53e00d5c0fda5864663', NULL);
INSERT INTO public.ledger VALUES (53, 1798288317226, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"no_leak_found"}', '9ddc419bbe430b4a69980715a88b07c9fe8569be09c19ea1184f8b4d58fb55c7', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:293d96f83e44d482f91c17e91efcdca67ab94671023d4b28b747dbcd1e4f04a45f2d7ec6013f8905b37e740642b97fa62a56f23579da02f850b54ef64bab9305');
INSERT INTO public.ledger VALUES (57, 1798288318214, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"stored","verdict":"skipped"}', 'e21684f8f860edf9d6bdbb7ae465da9c0a8f7c78bec39d9b0b229c3308b71a9f', NULL);
INSERT INTO public.ledger VALUES (58, 1798288318339, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"no_leak_found"}', 'e26d13f5e8e1b256643764aca44b51906d78a6d2ee0cf07199cd27f2966a4c5d', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:47e9ffbf758dc823f4104af0118dc511e3a3947a2962b1741e017a312f11fb2a414857d3d6589f95cee7035912bc9c8d338ebbbc5a1dc3e062f83b5c933c0905');
INSERT INTO public.ledger VALUES (27, 1798288315563, 'request', '{"id":"chatcmpl-639685d9ad4d695696cf8cdd4341bb4a","tenant":"globex","model":"@acme/leaky","role":"primary","gateway":"vm:36297"}', '0c30fce84c1ee47b84c41ec6d343591971b9ba4f50067cbb1685729e4f0f8dfb', NULL);
INSERT INTO public.ledger VALUES (28, 1798288315527, 'response', '{"id":"chatcmpl-0aa77d664277090ac96fafe0a9d5c24a","outcome":"finished","replicas":[],"prompt_tokens":160,"completion_tokens":2}', 'fe9a7f215847bf3c103a8b733a5979737aaef11d99f769e168ea562d7ef3d156', NULL);
INSERT INTO public.ledger VALUES (29, 1798288315540, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'a4afc0885acaaca121cb61758962b67a0b9ff72d4417e9a18ec73625e7323d61', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:d76e741f12c0ee8de7ef7874bfce5ef775cfb24e123ec49d93593c6f4b8e7813d364d27d1245b8b6e4238a1aca3de425ee8c998a7a85dedfc32871ed278b930d');
INSERT INTO public.ledger VALUES (30, 1798288315617, 'request', '{"id":"chatcmpl-b532249ea97cb8244d9ca4b6c7c5b521","tenant":"gone","model":"@acme/sound","role":"primary","gateway":"vm:36297"}', 'b402c154232db24b1776182bb2ec12f5cfd614c58fe72281dba2e91dc8bcd657', NULL);
INSERT INTO public.ledger VALUES (31, 1798288315576, 'response', '{"id":"chatcmpl-639685d9ad4d695696cf8cdd4341bb4a","outcome":"finished","replicas":["http://127.0.0.1:46525"],"prompt_tokens":160,"completion_tokens":2}', 'd6e8f06e998816398b20ab11ffc8bdd5f78fb4d892eba3081103368cf32d273d', NULL);
INSERT INTO public.ledger VALUES (32, 1798288315600, 'replay', '{"id":"chatcmpl-0aa77d664277090ac96fafe0a9d5c24a","outcome":"matched"}', 'f8d939d649705afeae99e8219e753126cb32a47d3e29d3491546241a922483f4', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:2447f2d901de02f16f14bd011caed335360027c59d8961d038cd28550f52e05c36cdd547ab66c00b2916ad78dacf445bedabd6483ee3113290cdd5f5673bbc0b');
INSERT INTO public.ledger VALUES (36, 1798288315750, 'request', '{"id":"chatcmpl-1ab01b0393d4dd0e6130e5bc84276310","tenant":"acme","model":"@acme/sound","role":"primary","gateway":"vm:36297"}', 'f4a2e5a4b478fbe13783b6d4ac2704bf8cc24e7653792bb33742225dc19711d2', NULL);
INSERT INTO public.ledger VALUES (37, 1798288315692, 'response', '{"id":"chatcmpl-279b7394f83c7be3c40f86e3d179562f","outcome":"finished","replicas":["http://127.0.0.1:46525"],"prompt_tokens":160,"completion_tokens":2}', '9a9604394268e8eb55b0dbcc11ff969a201d4f2fc1dc335f49697ff02e32837b', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:26975bd920494af8e81118de79822d3b9f0b76116930dd201115011f811ccedfb721dedfb16dc8a712871fa92635554fb378674f3a14624cddfa53fe145bf109');
INSERT INTO public.ledger VALUES (49, 1798288316888, 'admin', '{"action":"tenant purge","tenant":"globex"}', '4f69ecfd98d0a1269761aaf3301accbe2f7ff2b1a6320d81518e22e6f426704c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:29dd671d47b456738777c7c140c9fa4486a6552d067ba1247018bd0251b0834755bdee648ceb5fd980255db36fae70f751aa989645c4c103b197586fa177e700');
INSERT INTO public.ledger VALUES (50, 1798288316780, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"duplicate-ids","verdict":"skipped"}', '51e20a6dd1c30ac40701aa026218e845c5f86a40a01bfdf182cfbea506652af1', NULL);
INSERT INTO public.ledger VALUES (51, 1798288316821, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'cfd7ac727e5b449fb53cb50408dc58b73a4048d8bb06b5bda0007954517102f9', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:9c7acc7565100f1c7fc846d8ccc193ea6e41899761e4b36d78d690297485d7c08cac4225f909c148a07ca6d045cad0607860800b5a1a8b32dd0bf8fe3b7fb004');
INSERT INTO public.ledger VALUES (54, 1798288317976, 'admin', '{"action":"tenant remove","tenant":"gone"}', '4c6e3aee365de9973cf882e96e559a566021876c0fcdc3e1ba25da1fb31f216c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:98f424b4a6c49321767d0c729ba350a034ea1d44399e66d45238f8336cc3144198b35a7dda5ace996ef6d13d27ca8de598d3471261363679f882ae477e6d6f0c');
INSERT INTO public.ledger VALUES (55, 1798288318087, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'a41e44535ea48a8c10a64635050b443d3d3d045d27a7447909aa5388e35e7d79', NULL);
INSERT INTO public.ledger VALUES (56, 1798288318113, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"status-routes","verdict":"skipped"}', 'd6304243e968d702c5c3da660d08110bc23f3d1715718d4239ea92d582bb0fd8', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:6636d3ad26f8e641cae00a011390b8db4a5ba6a14608f279a386b66a390468d0f2594979dad14d0e30ca5a7d08b958fbd8b12d00db5514a6042b1605e7b2ad0f');
INSERT INTO public.ledger VALUES (59, 1798288318493, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '0d641adb46a2bb7ab88b62601f96780312849dd6df02dcc991a31ea010035cd0', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:43b933c6e3d6639918a97b91c14d30651b7c389bd55bdbcffa686d54996977c862b765c9e44fbaa83c296690917a732d9a9ba93effe9dfa17687159528d67f0a');
INSERT INTO public.ledger VALUES (62, 1798288319397, 'incident', '{"model":"@acme/leaky","incident":"20261226-ff3521","role":"primary","runtime":"sglang","replica":"http://127.0.0.1:46525","gateway":"vm:36297","detector":"partition","summary":"One domain hit another''s cache.","evidence":[{"kind":"counts","summary":"One domain hit another''s cache.","canary":null,"reply_sha256":null,"p_value":null}],"since":0}', 'a7f3609a4a52e870a86f6eb2f4915ad5c52da7f3814274a4941f25a65145d31c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:9177405bc8590329166e48df861443ab227bd40fe4db6deb6c1f86eef706bd97ecbf7f9578dea92318e4af4a8c12268d0eb711e3f84ab46948baf4fa0952000b');
INSERT INTO public.ledger VALUES (69, 1798288320625, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '95c2b8d702a14465121e883cd01fab5c9c8c42b38be6d435efabe01ebf346c8c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:b10623acaebcc31c2368c8936ac5800dd04d574db24ce84e546db2a03dae9fabc4714264e71c938dbc68793e0fb3b01d25af002524499689a4f368535778300a');
INSERT INTO public.ledger VALUES (60, 1798288318976, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '5c8c4f3f5bce8cd7f20d57c9f04097ed8b96973d1bcf270248b9453ec3e8616c', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:e6a880ddc5e5e0be288a57392431c10c4cf60c5f5b957006f89e0f9e036453262eb659a7174b685da1a4868367db5ca4205d020f3187b48c34f112d9dddad906');
INSERT INTO public.ledger VALUES (61, 1798288319242, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '7eb5838e9dc94c3476ed06b3136359feaaa08a3d743b2778465ce63899ff18ac', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:5f23289f9ff2374e8adcccba0a8ebc37af9f136c1e574e3ff4f3291a03b14cdaf28bbd3828fad1659d6051431bd1845b8ebf866a7838a3f441b1a083932ebe08');
INSERT INTO public.ledger VALUES (63, 1798288319387, 'probe', '{"model":"@acme/leaky","role":"primary","replica":"http://127.0.0.1:46525","probe":"partition","verdict":"leak"}', 'bbb97702e699857e8702b3e704e5873576268105005c12d003b40ccb941632f2', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:3894b34ecdddc62b43d466175309d9ee649f17d035f80e308f446551d03d090fe3bdda96985d7938717c66e4e7ec4cd5ffe3be7d1cdd5d2978bbebdd4a45050f');
INSERT INTO public.ledger VALUES (64, 1798288319708, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found","incident":"20261226-ff3521"}', '37bbcb0a2c681326da700037f6c2bc4e5da2e1194c041d44d7fd826b0674f90f', NULL);
INSERT INTO public.ledger VALUES (65, 1798288319717, 'others_checked', '{"incident":"20261226-ff3521"}', '54979e50a97a37b37b82522c172cb919b0f7b71ed7dd2d362a12289f22c57536', NULL);
INSERT INTO public.ledger VALUES (66, 1798288319734, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '87e0c90f428992295d915979c075c3f2ef82605ad4bab41b170df04dcf962f96', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:0b723fbf876e0bbe15f28b8fc21942d29adc90197e1a32999c1e0cb57529f3b6664fd36b6dd7802fdad42908e63e744aee5cf24dbe6a265c458dc5ce3bbee508');
INSERT INTO public.ledger VALUES (67, 1798288320081, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', 'd95001ffd1ebf1f0d4ce64645209606c4dd073c2dc8be09616e125e750ff291e', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:29cb9ae8d73d71d16d647cfa3f2592a6785b213a5438a239c815960b21a6c6c3d7387ce39f9554f9f6a64c37076dbd2dabb656b158cbd45d3e57122e10a0470e');
INSERT INTO public.ledger VALUES (68, 1798288320343, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"partition","verdict":"no_leak_found"}', '56a38b930601bf01941e896b92424d58cb5c525585e7604d37722b8f369315e2', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:3dea29521f3e2a33495ee4cb1c8793f095fae3e3e27748ad3230fe2ff3b0d27363d9a56bdc2f6c89758625ae1148f78ac0422a7a2843207fc4065edfe2e8c200');
INSERT INTO public.ledger VALUES (70, 1798288321293, 'probe', '{"model":"@acme/sound","role":"primary","replica":null,"probe":"shared-cache","verdict":"inconclusive"}', 'b4a8e8101f2dc88e95f88b412deed02c0e309363c05cd6f836ee58d93b0796f5', 'fef9f34802823be2b52c408e231f1c093acb9be56a30a943b165a4674db46bbc:66a884e14016ac466d310a16319e8c7328f43263010b0d05556c4028b34b680020400e54d49150ab5d372097d83c452f87fde05b82c36af095ba29b35cf8690e');


--
-- Data for Name: models; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.models VALUES ('@acme/leaky', 'primary', '{"primary": "20261226-ff3521"}', 1, NULL);


--
-- Data for Name: pools; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.pools VALUES ('@acme/sound', 524224);


--
-- Data for Name: revision; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.revision VALUES (10);


--
-- Data for Name: running; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: tenants; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.tenants VALUES ('acme', 1798288308, '\x7ef12353ec5e5ff41f61ceab65dce150b3b4f3a461df2b54f4a2c6501492fab3', 64, NULL, 'Zoë <security@acme.example>', 'tenant', 600, 90000, 4);
INSERT INTO public.tenants VALUES ('globex', 1798288308, '\x4fdd6a549fb6f2e46d7d58a487236870336f770fdd29c0a49249eb135dab13bd', 0, '["@acme/sound", "@acme/leaky"]', NULL, 'user', NULL, NULL, NULL);


--
-- Data for Name: usage; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.usage VALUES ('2026-12-26', 'globex', '@acme/sound', 1, 160, 0, 2);
INSERT INTO public.usage VALUES ('2026-12-26', 'globex', '@acme/leaky', 1, 160, 0, 2);
INSERT INTO public.usage VALUES ('2026-12-26', 'gone', '@acme/sound', 1, 160, 0, 2);
INSERT INTO public.usage VALUES ('2026-12-26', 'gone', '@acme/leaky', 1, 160, 0, 2);
INSERT INTO public.usage VALUES ('2026-12-26', 'acme', '@acme/sound', 2, 320, 144, 4);
INSERT INTO public.usage VALUES ('2026-12-26', 'acme', '@acme/leaky', 2, 320, 144, 4);


--
-- Name: alembic_version alembic_version_pkc; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);


--
-- Name: allowances allowances_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.allowances
    ADD CONSTRAINT allowances_pkey PRIMARY KEY (tenant);


--
-- Name: claims claims_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (replica, holder);


--
-- Name: gateways gateways_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.gateways
    ADD CONSTRAINT gateways_pkey PRIMARY KEY (name);


--
-- Name: incidents incidents_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.incidents
    ADD CONSTRAINT incidents_pkey PRIMARY KEY (id);


--
-- Name: keys keys_digest_key; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_digest_key UNIQUE (digest);


--
-- Name: keys keys_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (id);


--
-- Name: ledger ledger_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.ledger
    ADD CONSTRAINT ledger_pkey PRIMARY KEY (number);


--
-- Name: models models_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.models
    ADD CONSTRAINT models_pkey PRIMARY KEY (name);


--
-- Name: pools pools_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.pools
    ADD CONSTRAINT pools_pkey PRIMARY KEY (model);


--
-- Name: running running_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.running
    ADD CONSTRAINT running_pkey PRIMARY KEY (tenant, gateway);


--
-- Name: tenants tenants_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.tenants
    ADD CONSTRAINT tenants_pkey PRIMARY KEY (name);


--
-- Name: usage usage_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (day, tenant, model);


--
-- Name: ix_keys_tenant; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX ix_keys_tenant ON public.keys USING btree (tenant);


--
-- Name: allowances allowances_tenant_fkey; Type: FK CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.allowances
    ADD CONSTRAINT allowances_tenant_fkey FOREIGN KEY (tenant) REFERENCES public.tenants(name) ON DELETE CASCADE;


--
-- Name: keys keys_tenant_fkey; Type: FK CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_tenant_fkey FOREIGN KEY (tenant) REFERENCES public.tenants(name) ON DELETE CASCADE;


--
-- Name: running running_tenant_fkey; Type: FK CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.running
    ADD CONSTRAINT running_tenant_fkey FOREIGN KEY (tenant) REFERENCES public.tenants(name) ON DELETE CASCADE;


--
-- PostgreSQL database dump complete
--

\unrestrict cJGbylyb95BeVJOV30ioNVascshTxB7Ak7DD9WgNwvhbs9zUBQodrWbRhp3rOQj

